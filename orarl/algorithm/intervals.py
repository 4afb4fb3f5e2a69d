"""Confidence intervals for a mean score over a few seeds or over validation records."""

import math
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


class Significance(str, Enum):
    """What the interval of a difference shows. Compare the members; their values are only for printing."""

    BETTER = "better"
    WORSE = "worse"
    INCONCLUSIVE = "no difference shown"

    def __str__(self) -> str:
        return self.value


class Interval(NamedTuple):
    """A mean, and half the width of its 95% confidence interval."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        """Return the interval by Student's t. A single value gives an infinite margin."""
        count = len(values)
        if count <= 1:
            return cls(fmean(values), math.inf)
        critical_value = stdtrit(count - 1, UPPER_QUANTILE)
        margin = critical_value * stdev(values) / math.sqrt(count)
        return cls(fmean(values), float(margin))

    @property
    def verdict(self) -> Significance:
        """Whether the interval of a difference lies above 0, lies below it, or contains it."""
        if abs(self.mean) <= self.margin:
            return Significance.INCONCLUSIVE
        return Significance.BETTER if self.mean > 0 else Significance.WORSE

    def __format__(self, spec: str) -> str:
        mean = format(self.mean, spec)
        if not math.isfinite(self.margin):
            return mean
        margin = format(self.margin, spec.lstrip("+"))
        return f"{mean} ± {margin}"


def paired_difference(scores: Mapping[Hashable, float], baseline: Mapping[Hashable, float]) -> Interval | None:
    """Return the interval of `scores` minus `baseline` over the seeds or records that both have, or None if none.

    Two runs of one seed draw their records in the same order, so pairing them removes that noise.
    """
    differences = [score - baseline[key] for key, score in scores.items() if key in baseline]
    return Interval.of(differences) if differences else None
