"""What a few seeds, or some records, can show."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import stdtrit


class Interval(NamedTuple):
    """A mean, and half the width of its 95% interval by Student's t. One value gives an infinite width."""

    mean: float
    margin: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Interval":
        count = len(values)
        margin = stdtrit(count - 1, 0.975) * stdev(values) / math.sqrt(count) if count > 1 else math.inf
        return cls(fmean(values), float(margin))

    @property
    def verdict(self) -> str:
        """Of a difference."""
        return "no difference shown" if abs(self.mean) <= self.margin else "better" if self.mean > 0 else "worse"

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + (f" ± {self.margin:{spec.lstrip('+')}}" if math.isfinite(self.margin) else "")


def paired_difference(scores: Mapping[Hashable, float], baseline: Mapping[Hashable, float]) -> Interval | None:
    """Over the seeds or records that both have. A seed fixes the order of records, which both then share."""
    differences = [score - baseline[seed] for seed, score in scores.items() if seed in baseline]
    return Interval.of(differences) if differences else None
