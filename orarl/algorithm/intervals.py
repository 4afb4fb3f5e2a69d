"""Confidence intervals for a mean score over a few seeds or over validation records."""

import math
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from statistics import fmean, stdev
from typing import NamedTuple

from scipy.special import betaincinv, stdtrit

from orarl.runtime.grouping import group_rows

ERROR_RATE = 0.05  # of a two-sided 95% interval
TIE_ERROR_RATE = 0.2  # a lead is more than a tie if it is 90% sure, which that of a single record never is
MIN_CHANGES_FOR_T = 10  # with fewer records that changed, their differences are far from normal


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
    def of(cls, values: Sequence[float], error_rate: float = ERROR_RATE) -> "Interval":
        """Return the interval by Student's t. A single value gives an infinite margin."""
        count = len(values)
        if count <= 1:
            return cls(fmean(values), math.inf)
        critical_value = stdtrit(count - 1, 1 - error_rate / 2)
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


def paired_difference(
    scores: Mapping[Hashable, float], baseline: Mapping[Hashable, float], comparisons: int = 1
) -> Interval | None:
    """Return the interval of `scores` minus `baseline` over the seeds that both have, or None if none.

    Two runs of one seed draw their records in the same order, so pairing them removes that noise. Bonferroni's
    correction widens the interval, so that those of all `comparisons` hold together.
    """
    differences = [score - baseline[key] for key, score in scores.items() if key in baseline]
    return Interval.of(differences, ERROR_RATE / comparisons) if differences else None


def score_over_records(scores: Sequence[float], prompt_ids: Sequence[Hashable]) -> Interval:
    """Return the interval of a mean score. Records with equal prompts are one observation.

    Where each is right or wrong, the margin reaches the farther end of Clopper and Pearson's exact interval.
    """
    values = _by_prompt(scores, prompt_ids)
    interval = Interval.of(values)
    if len(values) > 1 and set(scores) <= {0, 1}:
        low, high = _exact_bounds(interval.mean * len(values), len(values))
        return interval._replace(margin=max(interval.mean - low, high - interval.mean))
    return interval


def difference_over_records(
    scores: Sequence[float], baseline: Sequence[float], prompt_ids: Sequence[Hashable]
) -> Interval:
    """Return the interval of `scores` minus `baseline`, paired by record.

    Where few prompts changed, or all by the same amount, it is at least as wide as the exact sign test needs.
    """
    differences = [score - base for score, base in zip(scores, baseline, strict=True)]
    values = _by_prompt(differences, prompt_ids)
    interval = Interval.of(values)
    totals = [sum(differences[index] for index in indices) for indices in group_rows(prompt_ids).values()]
    changes = [total for total in totals if total]
    if not changes:
        _, high = _exact_bounds(0, len(values))  # of the share of prompts that may change
        return interval._replace(margin=max(interval.margin, high))
    if len(changes) >= MIN_CHANGES_FOR_T and len(set(map(abs, changes))) > 1:
        return interval

    agreeing = sum((change > 0) == (interval.mean > 0) for change in changes)
    low, _ = _exact_bounds(agreeing, len(changes))
    nearest_to_zero = (2 * low - 1) * sum(map(abs, changes)) / len(differences)
    return interval._replace(margin=max(interval.margin, abs(interval.mean) - nearest_to_zero))


def tie_margin(scores: Sequence[float], best: Sequence[float], prompt_ids: Sequence[Hashable]) -> float:
    """Return how far the mean of `scores` may be below that of `best` and still tie with it, paired by record."""
    differences = [score - of_best for score, of_best in zip(scores, best, strict=True)]
    values = _by_prompt(differences, prompt_ids)
    if len(values) == 1:
        return 0.0  # one prompt shows no noise
    return Interval.of(values, TIE_ERROR_RATE).margin


def _by_prompt(values: Sequence[float], prompt_ids: Sequence[Hashable]) -> list[float]:
    """Return one value for each prompt, such that their mean is the records', with its cluster-robust variance."""
    mean = fmean(values)
    groups = group_rows(prompt_ids).values()
    scale = len(groups) / len(values)
    return [mean + scale * sum(values[index] - mean for index in indices) for indices in groups]


def _exact_bounds(successes: float, trials: int) -> tuple[float, float]:
    """Return Clopper and Pearson's interval for a share."""
    successes = round(successes, 6)
    failures = trials - successes
    low = betaincinv(successes, failures + 1, ERROR_RATE / 2) if successes else 0
    high = betaincinv(successes + 1, failures, 1 - ERROR_RATE / 2) if failures else 1
    return float(low), float(high)
