"""Did a run learn? Its first and last validation are compared record by record."""

from typing import Any, NamedTuple

from orarl.algorithm.intervals import Interval, paired_difference
from orarl.trainer.run.folder import RunFolder

WORDS = {"better": "It learned", "worse": "It got worse", "no difference shown": "No change is shown"}


class Verdict(NamedTuple):
    """`before` and `after` are the answers of the two validations."""

    first: int
    last: int
    before: list[dict[str, Any]]
    after: list[dict[str, Any]]
    gain: Interval

    def __str__(self) -> str:
        start, end = (Interval.of([*_scores(answers).values()]).mean for answers in (self.before, self.after))
        since = f"at step {self.first}" if self.first else "before training"
        return (
            f"{WORDS[self.gain.verdict]}: val/score went from {start:.3f} {since} to {end:.3f} at step {self.last}, "
            f"which is {self.gain:+.3f} (95% interval over the {len(self.after)} validation records)."
        )


def verdict_of(run: RunFolder) -> Verdict | None:
    """None without two validations that compare."""
    if len(steps := [row["step"] for row in run.scores()]) < 2:
        return None
    before, after = run.answers(steps[0]), run.answers(steps[-1])
    gain = paired_difference(_scores(after), _scores(before)) if len(before) == len(after) else None
    return gain and Verdict(steps[0], steps[-1], before, after, gain)


def _scores(answers: list[dict[str, Any]]) -> dict[Any, float]:
    return {number: row["reward"]["overall"] for number, row in enumerate(answers) if row["reward"]}
