"""The result of `orarl compare`: a table with a line for each arm, which is one of the things that are compared."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from orarl.algorithm.intervals import Interval, paired_difference
from orarl.reporting.runs import SEED, RunLog


@dataclass(frozen=True)
class ArmTable:
    """Compares each arm with the baseline, by the last validation of its runs."""

    arms: dict[str, list[RunLog]]  # each arm's finished runs, one for each seed
    baseline: str  # It is missing from `arms` while none of its runs has finished.
    metric: str
    planned_arms: int
    planned_seeds: int

    note = (
        "Each ± is a 95% interval over the seeds, for these validation records. Differences are paired by seed, "
        "and widened so that all of them hold together. Where none is shown, more seeds may show one."
    )

    def rows(self) -> list[list[str]]:
        """Return the cells as text. The first row is the header."""
        header = [
            "Arm",
            self.metric,
            "By seed",
            f"Against {self.baseline}",
            "Verdict",
            "Training seconds",
            "Reply tokens",
        ]
        return [header, *(self._row(name) for name in self.arms)]

    def _row(self, name: str) -> list[str]:
        runs = self.arms[name]
        scores = _last_values(runs, self.metric)
        difference, verdict = self._against_baseline(name)
        return [
            name,
            f"{Interval.of(list(scores.values())):.3f}",
            ", ".join(f"{score:.3f}" for score in scores.values()),
            difference,
            verdict,
            f"{fmean(run.training_seconds for run in runs):.0f}",
            f"{fmean(_last_values(runs, 'val/length_mean').values()):.1f}",
        ]

    def _against_baseline(self, name: str) -> tuple[str, str]:
        """Return the cells with the arm's difference from the baseline, and with the verdict on that."""
        if name == self.baseline:
            return "", "baseline"
        scores = _last_values(self.arms[name], self.metric)
        baseline_scores = _last_values(self.arms.get(self.baseline, []), self.metric)
        difference = paired_difference(scores, baseline_scores, comparisons=self.planned_arms - 1)
        if difference is None:
            return "", ""
        paired_seeds = len(scores.keys() & baseline_scores.keys())
        if paired_seeds < self.planned_seeds:  # the runs that fail are seldom a fair sample
            return f"{difference:+.3f}", f"none, with {paired_seeds} of {self.planned_seeds} seeds"
        return f"{difference:+.3f}", f"{difference.verdict}"

    def as_markdown(self) -> str:
        """Return the table with its columns aligned, so that it also reads well in a terminal."""
        rows = [[cell.replace("|", "\\|") for cell in row] for row in self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = []
        for row in rows:
            cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
            lines.append("| " + " | ".join(cells) + " |")
        return "\n".join([*lines, "", self.note])


def _last_values(runs: Sequence[RunLog], metric: str) -> dict[Hashable, float]:
    """Return a metric's value at the last step of each run, by seed."""
    return {run.settings[SEED]: run.history[-1][metric] for run in runs}
