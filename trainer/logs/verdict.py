"""Decide whether a run learned, by comparing its first and last validation record by record."""

from typing import Any, NamedTuple

from orarl.algorithm.intervals import Interval, Significance, paired_difference
from orarl.trainer.run.folder import RunFolder

HEADLINES = {
    Significance.BETTER: "It learned",
    Significance.WORSE: "It got worse",
    Significance.INCONCLUSIVE: "No change is shown",
}


class RunVerdict(NamedTuple):
    """The change in score between two validations."""

    first_step: int
    last_step: int
    first_score: float
    last_score: float
    records: int
    gain: Interval

    @property
    def headline(self) -> str:
        """Return the verdict in a few words."""
        return HEADLINES[self.gain.verdict]

    def __str__(self) -> str:
        since = f"at step {self.first_step}" if self.first_step else "before training"
        return (
            f"{self.headline}: val/score went from {self.first_score:.3f} {since} to {self.last_score:.3f} at step "
            f"{self.last_step}, which is {self.gain:+.3f} (95% interval over the {self.records} validation records)."
        )


def judge_run(run: RunFolder) -> RunVerdict | None:
    """Return the run's verdict, or None unless it has two validations that can be compared."""
    steps = [metrics["step"] for metrics in run.scores()]
    if len(steps) < 2:
        return None
    first_predictions = run.answers(steps[0])
    last_predictions = run.answers(steps[-1])
    if len(first_predictions) != len(last_predictions):
        return None

    first_scores = _scores_by_index(first_predictions)
    last_scores = _scores_by_index(last_predictions)
    gain = paired_difference(last_scores, first_scores)
    if gain is None:
        return None
    return RunVerdict(
        first_step=steps[0],
        last_step=steps[-1],
        first_score=Interval.of(list(first_scores.values())).mean,
        last_score=Interval.of(list(last_scores.values())).mean,
        records=len(last_predictions),
        gain=gain,
    )


def _scores_by_index(predictions: list[dict[str, Any]]) -> dict[Any, float]:
    return {index: line["reward"]["overall"] for index, line in enumerate(predictions) if line["reward"]}
