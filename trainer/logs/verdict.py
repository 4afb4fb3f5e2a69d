"""Decide whether a run learned. Record by record, its model must beat its start, and the best constant response."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orarl.algorithm.intervals import Interval, Significance, difference_over_records
from orarl.runtime.grouping import group_rows
from orarl.trainer.run.folder import RunFolder

HEADLINES = {
    Significance.BETTER: "It learned",
    Significance.WORSE: "It got worse",
    Significance.INCONCLUSIVE: "No change is shown",
}


class RunVerdict(NamedTuple):
    """How the run's model compares with its first validation, and with a constant response."""

    first_step: int
    step: int  # the exported one, or else the last that was validated
    first_score: float
    score: float  # cross-validated, if the step was chosen for its score
    choices: int  # the number of validated steps that it was chosen from
    records: int
    gain: Interval
    over_constant: Interval | None

    @property
    def is_only_constant(self) -> bool:
        """Whether the score has risen, but is not shown to beat that of a constant response."""
        has_risen = self.gain.verdict is Significance.BETTER
        return has_risen and self.over_constant is not None and self.over_constant.verdict is not Significance.BETTER

    @property
    def significance(self) -> Significance:
        return Significance.INCONCLUSIVE if self.is_only_constant else self.gain.verdict

    @property
    def headline(self) -> str:
        """Return the verdict in a few words."""
        if self.is_only_constant:
            return "It is not shown to beat a constant response"
        return HEADLINES[self.gain.verdict]

    @property
    def difference(self) -> Interval:
        """The difference that the headline is about."""
        return self.over_constant if self.over_constant and self.is_only_constant else self.gain

    def __str__(self) -> str:
        since = f"at step {self.first_step}" if self.first_step else "before training"
        text = (
            f"{self.headline}: val/score went from {self.first_score:.3f} {since} to {self.score:.3f} at step "
            f"{self.step}, which is {self.gain:+.3f} (95% interval over the {self.records} validation records)."
        )
        if self.over_constant:
            text += f" Against the best constant response it is {self.over_constant:+.3f}."
        if self.choices > 1:
            text += f" The step was chosen from {self.choices}, so its score is cross-validated."
        return text


def judge_run(run: RunFolder) -> RunVerdict | None:
    """Return the run's verdict, or None unless it has two validations that can be compared."""
    steps = [metrics["step"] for metrics in run.scores()]
    exported_step = run.exported_step()
    if len(steps) < 2 or exported_step == steps[0]:
        return None
    step = exported_step if exported_step in steps else steps[-1]
    assert step is not None
    was_chosen = step == exported_step and run.settings(["trainer.export"])["trainer.export"] in ("auto", "best")
    candidates = [candidate for candidate in steps if candidate > 0] if was_chosen else [step]

    first_lines = run.answers(steps[0])
    first_scores = _scores(run, steps[0])
    scores_by_candidate = [_scores(run, candidate) for candidate in candidates]
    if not first_scores or any(len(scores) != len(first_scores) for scores in scores_by_candidate):
        return None
    prompt_ids = [line.get("prompt_id", index) for index, line in enumerate(first_lines)]
    scores = cross_validated(scores_by_candidate, prompt_ids)

    constant = run.constant_response()
    over_constant = None
    if constant and len(constant.scores) == len(scores):
        over_constant = difference_over_records(scores, constant.scores, prompt_ids)
    return RunVerdict(
        first_step=steps[0],
        step=step,
        first_score=fmean(first_scores),
        score=fmean(scores),
        choices=len(candidates),
        records=len(scores),
        gain=difference_over_records(scores, first_scores, prompt_ids),
        over_constant=over_constant,
    )


def cross_validated(scores_by_step: Sequence[Sequence[float]], prompt_ids: Sequence[int]) -> list[float]:
    """Return each record's score at the step that is best on all other prompts.

    The best of several noisy scores is too high on average. Here no record has a say in the step that it is scored at.
    """
    totals = [sum(scores) for scores in scores_by_step]
    result = [0.0] * len(prompt_ids)
    for indices in group_rows(prompt_ids).values():
        on_others = [
            total - sum(scores[index] for index in indices)
            for total, scores in zip(totals, scores_by_step, strict=True)
        ]
        best = max(range(len(totals)), key=lambda position: (on_others[position], position))
        for index in indices:
            result[index] = scores_by_step[best][index]
    return result


def _scores(run: RunFolder, step: int) -> list[float]:
    return [line["reward"]["overall"] for line in run.answers(step) if line["reward"]]
