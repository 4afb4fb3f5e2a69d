"""How well masks agree: cIoU and gIoU for images, and DAVIS's J&F for video."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orarl.tasks.metrics import mean

BOUNDARY_TOLERANCE = 0.008  # as a share of the image's diagonal


class MaskOverlap(NamedTuple):
    """How well the predicted mask of an image, or the masks of a video, match the true ones."""

    video: bool
    intersection: int  # in pixels, over all frames
    union: int
    j: float  # the IoU, averaged over the frames
    f: float  # the F-measure of the boundaries, averaged over the frames


def overlap(masks: Sequence[np.ndarray], truths: Sequence[np.ndarray], video: bool) -> MaskOverlap:
    """Compare predicted masks with the true ones, frame by frame. Two empty masks agree fully."""
    total_intersection = 0
    total_union = 0
    ious = []
    f_measures = []
    for mask, truth in zip(masks, truths, strict=True):
        intersection = int((mask & truth).sum())
        union = int((mask | truth).sum())
        total_intersection += intersection
        total_union += union
        ious.append(intersection / union if union else 1.0)
        f_measures.append(boundary_f_measure(mask, truth))
    return MaskOverlap(
        video=video, intersection=total_intersection, union=total_union, j=mean(ious), f=mean(f_measures)
    )


def boundary_f_measure(mask: np.ndarray, truth: np.ndarray) -> float:
    """Return the F-measure of two masks' boundaries, whose pixels match if they are within the tolerance."""
    from scipy.ndimage import distance_transform_edt

    predicted = _boundary(mask)
    expected = _boundary(truth)
    if not predicted.any() or not expected.any():
        return float(predicted.any() == expected.any())
    radius = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    distance_to_expected = distance_transform_edt(~expected)
    distance_to_predicted = distance_transform_edt(~predicted)
    precision = float((distance_to_expected[predicted] <= radius).mean())
    recall = float((distance_to_predicted[expected] <= radius).mean())
    if precision + recall == 0:
        return 0.0
    return 2 * precision * recall / (precision + recall)


def _boundary(mask: np.ndarray) -> np.ndarray:  # [h, w] bool
    """Mark the pixels that differ from their neighbour to the right, below, or diagonally between those."""
    padded = np.pad(mask, (0, 1), mode="edge")
    right = padded[:-1, 1:]
    below = padded[1:, :-1]
    diagonal = padded[1:, 1:]
    return (mask != right) | (mask != below) | (mask != diagonal)


def mask_metrics(overlaps: Sequence[MaskOverlap]) -> dict[str, float]:
    """Return `ciou` and `giou` over the images, and `j`, `f` and `j&f` over the videos."""
    images = [item for item in overlaps if not item.video]
    videos = [item for item in overlaps if item.video]
    metrics = {}
    if images:
        total_intersection = sum(item.intersection for item in images)
        total_union = sum(item.union for item in images)
        metrics["ciou"] = total_intersection / max(1, total_union)
        metrics["giou"] = mean(item.j for item in images)
    if videos:
        metrics["j"] = mean(item.j for item in videos)
        metrics["f"] = mean(item.f for item in videos)
        metrics["j&f"] = (metrics["j"] + metrics["f"]) / 2
    return metrics
