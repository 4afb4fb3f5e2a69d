"""The shuffle bag: every index once per cycle, from a pool that may change between draws."""

import random
from collections.abc import Sequence
from typing import Any


class ShuffleBag:
    """The pool is the start of each bucket; at first all of them. Shuffling is done a draw at a time."""

    def __init__(self, buckets: Sequence[Sequence[int]], seed: int, shuffle: bool = True) -> None:
        self.buckets, self.shuffle = buckets, shuffle
        self.sizes = [len(bucket) for bucket in buckets]
        self.random = random.Random(seed)
        self.remaining: list[int] = []  # drawn from the end
        self.entered: list[int] = []  # during this cycle; they come up at random places among the remaining

    @property
    def bags(self) -> list["ShuffleBag"]:
        return [self]

    def expose(self, sizes: Sequence[int]) -> None:
        """Change how much of each bucket is in the pool. What enters joins the current cycle; what leaves goes now."""
        changes, self.sizes = list(zip(self.buckets, self.sizes, sizes, strict=True)), list(sizes)
        if not self.remaining and not self.entered:  # the next cycle starts from the whole pool
            return
        for bucket, old, new in changes:
            self.entered += bucket[old:new]
        if gone := {index for bucket, old, new in changes for index in bucket[new:old]}:
            self.remaining = [index for index in self.remaining if index not in gone]
            self.entered = [index for index in self.entered if index not in gone]

    def pass_over(self, times: Sequence[float]) -> None:
        """Begin within a cycle, from how often each index has been drawn. Those drawn most often wait for the next."""
        pool = [index for bucket, size in zip(self.buckets, self.sizes, strict=True) for index in bucket[:size]]
        most = max((times[index] for index in pool), default=0)
        self.remaining = [index for index in reversed(pool) if times[index] < most]

    def draw(self, count: int, step: int = 0) -> list[int]:
        if count > 0 and not any(self.sizes):
            raise ValueError("cannot draw from an empty pool")
        return [self._next() for _ in range(count)]

    def _next(self) -> int:
        if not self.remaining and not self.entered:
            for bucket, size in zip(self.buckets, self.sizes, strict=True):
                self.remaining += bucket[:size]
            self.remaining.reverse()
        left = len(self.remaining) + len(self.entered)
        place = self.random.randrange(left) if left > 1 else 0
        if place >= len(self.remaining):
            return _take(self.entered, place - len(self.remaining))
        return _take(self.remaining, place if self.shuffle else -1)

    def state_dict(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("sizes", "remaining", "entered")}
        return {"random": self.random.getstate(), **lists}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, internal, gauss = state["random"]
        self.random.setstate((version, tuple(internal), gauss))
        self.sizes, self.remaining, self.entered = (list(state[name]) for name in ("sizes", "remaining", "entered"))


def _take(items: list[int], place: int) -> int:
    items[place], items[-1] = items[-1], items[place]
    return items.pop()
