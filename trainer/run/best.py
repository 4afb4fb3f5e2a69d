"""The rule by which a run chooses the step to export, from its checkpoints' metrics or from the scores by record."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from orarl.algorithm.intervals import tie_margin


class Best(NamedTuple):
    """The checkpoint with the highest `val/score`, and the latest one that ties with it.

    The highest of several noisy scores is partly luck, and a later step has seen more. So a run exports the second.
    """

    step: int
    score: float
    latest_tie: int

    def is_tied_by(self, metrics: Mapping[str, Any]) -> bool:
        """Tell whether the later step that these metrics are of ties with the best."""
        return _is_tie(metrics["val/score"], self.score, metrics.get("val/tie_margin", 0))


def export_rule(export: str, keep_best: bool) -> str:
    """Return what `trainer.export` comes to. A run that does not keep its best checkpoints has no choice to make."""
    return "last" if export == "auto" and not keep_best else export


def best_position(scores_by_step: Sequence[Sequence[float]], prompt_ids: Sequence[int]) -> int:
    """Return the position of the step that `trainer.export=best` takes."""
    return max(reversed(range(len(scores_by_step))), key=lambda position: sum(scores_by_step[position]))


def latest_tie_position(scores_by_step: Sequence[Sequence[float]], prompt_ids: Sequence[int]) -> int:
    """Return the position of the step that `trainer.export=auto` takes."""
    best = scores_by_step[best_position(scores_by_step, prompt_ids)]
    return next(
        position
        for position, scores in reversed(list(enumerate(scores_by_step)))
        if _is_tie(fmean(scores), fmean(best), tie_margin(scores, best, prompt_ids))
    )


def _is_tie(score: float, best_score: float, margin: float) -> bool:
    """A score ties if it is as high as the best, or lower by no more than the noise of their difference."""
    return score + margin >= best_score
