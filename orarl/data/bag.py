"""Sampling without replacement, epoch after epoch, from a pool that may change between draws."""

import random
from collections.abc import Sequence
from typing import Any


class ShuffleBag:
    """Draws every index of its pool once in each cycle.

    The pool is the first `sizes[i]` indices of each bucket `i`, which at first is all of them. A curriculum changes
    the sizes in the middle of a cycle, so the bag does not shuffle a cycle up front: each draw picks one of the
    indices that are left. Without `shuffle`, the indices come in bucket order, and only those that entered during
    the cycle come at random times.
    """

    def __init__(self, buckets: Sequence[Sequence[int]], seed: int, shuffle: bool = True) -> None:
        self.buckets = buckets
        self.shuffle = shuffle
        self.sizes = [len(bucket) for bucket in buckets]
        self.random = random.Random(seed)
        self.remaining: list[int] = []  # of the indices that began this cycle; reversed, so that the next one is last
        self.entered: list[int] = []  # of the indices that joined during this cycle

    @property
    def bags(self) -> list["ShuffleBag"]:
        """Return the bag itself, so that a single bag is a `Sampler`."""
        return [self]

    def resize(self, sizes: Sequence[int]) -> None:
        """Set how many indices of each bucket are in the pool. The change applies to the current cycle too."""
        old_sizes = self.sizes
        self.sizes = list(sizes)
        if self._cycle_is_over():
            return

        removed: set[int] = set()
        for bucket, old_size, new_size in zip(self.buckets, old_sizes, sizes, strict=True):
            self.entered += bucket[old_size:new_size]
            removed.update(bucket[new_size:old_size])
        if removed:
            self.remaining = [index for index in self.remaining if index not in removed]
            self.entered = [index for index in self.entered if index not in removed]

    def pass_over(self, times_drawn: Sequence[float]) -> None:
        """Continue another run's cycle, given how often that run drew each index.

        The indices that were drawn most often have had their turn in this cycle, and wait for the next.
        """
        pool = self._pool()
        max_times = max((times_drawn[index] for index in pool), default=0)
        self.remaining = [index for index in reversed(pool) if times_drawn[index] < max_times]

    def end_cycle(self) -> None:
        """Drop what is left of this cycle, so that the next draw starts a new one."""
        self.remaining.clear()
        self.entered.clear()

    def draw(self, count: int, step: int = 0) -> list[int]:
        """Return the next `count` indices, which may span several cycles."""
        if count > 0 and not any(self.sizes):
            raise ValueError("cannot draw from an empty pool")
        return [self._draw_one() for _ in range(count)]

    def state_dict(self) -> dict[str, Any]:
        """Return the bag's state as JSON values."""
        return {
            "random": self.random.getstate(),
            "sizes": list(self.sizes),
            "remaining": list(self.remaining),
            "entered": list(self.entered),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
        version, internal_state, next_gaussian = state["random"]
        self.random.setstate((version, tuple(internal_state), next_gaussian))  # JSON turned the tuple into a list
        self.sizes = list(state["sizes"])
        self.remaining = list(state["remaining"])
        self.entered = list(state["entered"])

    def _pool(self) -> list[int]:
        pool: list[int] = []
        for bucket, size in zip(self.buckets, self.sizes, strict=True):
            pool += bucket[:size]
        return pool

    def _cycle_is_over(self) -> bool:
        return not self.remaining and not self.entered

    def _draw_one(self) -> int:
        if self._cycle_is_over():
            self.remaining = self._pool()
            self.remaining.reverse()

        # One position is drawn over both lists. Without shuffling, it only decides which of the two is next.
        num_left = len(self.remaining) + len(self.entered)
        position = self.random.randrange(num_left) if num_left > 1 else 0
        if position >= len(self.remaining):
            return _swap_and_pop(self.entered, position - len(self.remaining))
        if self.shuffle:
            return _swap_and_pop(self.remaining, position)
        return self.remaining.pop()


def _swap_and_pop(items: list[int], position: int) -> int:
    """Remove and return an item in constant time. The last item takes its position."""
    items[position], items[-1] = items[-1], items[position]
    return items.pop()


def group_indices(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """Map each distinct key, in sorted order, to the indices at which it occurs."""
    groups: dict[Any, list[int]] = {key: [] for key in sorted(set(keys))}
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups
