"""The averages that the tasks' scores and benchmark metrics share."""

from collections.abc import Iterable, Sequence


def mean(values: Iterable[float]) -> float:
    """Return the mean of the values, or 0 if there are none."""
    listed = list(values)
    return sum(listed) / max(1, len(listed))


def mean_by_key(keys: Iterable[str], values: Iterable[float]) -> dict[str, float]:
    """Return the mean of the values that have each key."""
    groups: dict[str, list[float]] = {}
    for key, value in zip(keys, values, strict=True):
        groups.setdefault(key, []).append(value)
    return {key: mean(group) for key, group in groups.items()}


def shares_at_thresholds(
    name: str, ious: Sequence[float], thresholds: Sequence[float] = (0.3, 0.5, 0.7)
) -> dict[str, float]:
    """Return the share of the IoUs that reach each threshold, under keys such as `recall@0.5`."""
    return {f"{name}@{threshold}": mean(iou >= threshold for iou in ious) for threshold in thresholds}
