"""Importance weights, which correct for samples that came from a slightly different policy than the actor's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Importance:
    """A weight outside `bounds` becomes 0. Without bounds, weights are cut at `cap`."""

    cap: float
    bounds: Sequence[float] = ()

    def __call__(self, log_ratio: Tensor) -> Tensor:
        weights = log_ratio.clamp(-20, 20).exp()
        if self.bounds:
            return weights.where((self.bounds[0] <= weights) & (weights <= self.bounds[1]), 0)
        return weights.clamp(max=self.cap)

    def __str__(self) -> str:
        return "from {:g} to {:g}".format(*self.bounds) if self.bounds else f"of up to {self.cap:g}"
