"""The shuffle bag: every index once per cycle, from a pool that may change between draws."""

import random
from collections.abc import Iterable
from typing import Any


class ShuffleBag:
    def __init__(self, pool: Iterable[int], seed: int, shuffle: bool = True) -> None:
        self.pool, self.shuffle = list(pool), shuffle
        self.random = random.Random(seed)
        self.remaining: list[int] = []  # drawn from the end

    def draw(self, count: int) -> list[int]:
        if not self.pool:
            raise ValueError("cannot draw from an empty pool")
        drawn = []
        for _ in range(count):
            if not self.remaining:
                self.remaining = self.pool[::-1]
                if self.shuffle:
                    self.random.shuffle(self.remaining)
            drawn.append(self.remaining.pop())
        return drawn

    def state_dict(self) -> dict[str, Any]:
        return {"random": self.random.getstate(), "remaining": list(self.remaining)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, internal, gauss = state["random"]
        self.random.setstate((version, tuple(internal), gauss))
        self.remaining = list(state["remaining"])
