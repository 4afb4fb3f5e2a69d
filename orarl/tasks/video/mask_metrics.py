"""How well masks agree: cIoU and gIoU for images, and DAVIS's J&F for video."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orarl.tasks.parsing import mean


class Overlap(NamedTuple):
    """How well one predicted mask, or one video's masks, match the true ones."""

    video: bool
    intersection: int
    union: int
    j: float  # IoU; of a video, the mean over its frames
    f: float  # the boundaries' F-measure, likewise


def overlap(masks: Sequence[np.ndarray], truths: Sequence[np.ndarray], video: bool) -> Overlap:
    both = [int((mask & truth).sum()) for mask, truth in zip(masks, truths, strict=True)]
    either = [int((mask | truth).sum()) for mask, truth in zip(masks, truths, strict=True)]
    j = mean(part / whole if whole else 1.0 for part, whole in zip(both, either, strict=True))
    return Overlap(video, sum(both), sum(either), j, mean(map(boundary_f, masks, truths)))


def boundary_f(mask: np.ndarray, truth: np.ndarray) -> float:
    """Boundary pixels match within 0.8% of the diagonal."""
    from scipy.ndimage import distance_transform_edt

    ours, theirs, radius = _boundary(mask), _boundary(truth), math.ceil(0.008 * math.hypot(*truth.shape))
    if not ours.any() or not theirs.any():
        return float(ours.any() == theirs.any())
    precision = float((distance_transform_edt(~theirs)[ours] <= radius).mean())
    recall = float((distance_transform_edt(~ours)[theirs] <= radius).mean())
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """Pixels that differ from the one to their right, below, or both."""
    wide = np.pad(mask, (0, 1), mode="edge")
    return (mask != wide[:-1, 1:]) | (mask != wide[1:, :-1]) | (mask != wide[1:, 1:])


def mask_metrics(overlaps: Sequence[Overlap]) -> dict[str, float]:
    metrics = {}
    if images := [item for item in overlaps if not item.video]:
        metrics["ciou"] = sum(item.intersection for item in images) / max(1, sum(item.union for item in images))
        metrics["giou"] = mean(item.j for item in images)
    if videos := [item for item in overlaps if item.video]:
        metrics |= {"j": mean(item.j for item in videos), "f": mean(item.f for item in videos)}
        metrics["j&f"] = (metrics["j"] + metrics["f"]) / 2
    return metrics
