"""Importance weights, which correct for samples that came from a slightly different policy than the actor's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

MAX_LOG_RATIO = 20  # so that a ratio and its gradient stay finite


def probability_ratio(log_ratio: Tensor) -> Tensor:
    """Return exp(log_ratio), after clipping it to a safe range."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


@dataclass(frozen=True)
class Importance:
    """Truncated importance sampling, which caps weights at `cap`, or masked importance sampling, if it has `bounds`."""

    cap: float
    bounds: Sequence[float] = ()  # a weight outside these two becomes 0

    def __call__(self, log_ratio: Tensor) -> Tensor:
        """Return each token's weight, given its log-prob under the actor minus that under the engine."""
        weights = probability_ratio(log_ratio)
        if not self.bounds:
            return weights.clamp(max=self.cap)
        low, high = self.bounds
        return weights.where((low <= weights) & (weights <= high), 0)

    def __str__(self) -> str:
        if not self.bounds:
            return f"of up to {self.cap:g}"
        low, high = self.bounds
        return f"from {low:g} to {high:g}"
