"""Samplers that go from easy records to hard ones: a moving mixture of levels, or levels that unlock in turn."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from orarl.data.bag import ShuffleBag
from orarl.data.settings import SamplerConfig
from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.types import Record


def level_of(record: Record) -> int:
    level = record.fields.get("level")
    if level is None and (calls := teacher_calls(record)) is not None:
        return len(calls)
    if level is None:
        raise InputError(f"{record.where} has neither a level nor tool_calls. Add one, or use sampler=shuffle.")
    digits = str(level).strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 10):
        raise InputError(f"{record.where}: its level is {brief(level)}. Use a whole number from 0.")
    return int(digits)


def mixture_shares(levels: Sequence[int], centre: float, sigma: float, floor: float) -> list[float]:
    squares = (np.array(levels) - centre) ** 2
    if sigma <= 0 or sigma * sigma == 0:
        return [float(number == squares.argmin()) for number in range(len(levels))]
    with np.errstate(over="ignore"):
        shares = np.exp(-(squares - squares.min()) / (2 * sigma * sigma))
    shares /= shares.sum()
    if shares[0] < floor:
        shares = np.append(floor, shares[1:] * (1 - floor) / (1 - shares[0]))
    return shares.tolist()


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Whole counts that sum to `total`. Leftovers go to the largest fractional parts; among equals, to the first."""
    weights = np.maximum(shares, 0.0) if max(shares) > 0 else np.ones(len(shares))
    exact = np.round(max(total, 0) * weights / weights.sum(), 9)
    counts = exact.astype(int)
    counts[np.argsort(np.round(counts - exact, 9), kind="stable")[: max(total, 0) - counts.sum()]] += 1
    return counts.tolist()


class Curriculum:
    """A sampler whose difficulty rises with the step, and with it the records that are in play."""

    bags: list[ShuffleBag]

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        self.levels, self.config, self.steps, self.seed, self.shuffle = levels, config, steps, seed, shuffle
        self.buckets: dict[int, list[int]] = {level: [] for level in sorted(set(levels))}
        for index, level in enumerate(levels):
            self.buckets[level].append(index)
        self.low, self.high = min(self.buckets), max(self.buckets)
        self.final = self.high if config.final_max_tool_calls is None else config.final_max_tool_calls
        self.batches = 0

    def difficulty(self, step: int) -> float:
        """`step` counts from 0. A run that is extended keeps its first length, and goes on at 1."""
        return 1.0 if self.steps <= 1 else min(1.0, max(0.0, step / (self.steps - 1)))

    def exposed(self, level: int, difficulty: float) -> int:
        start, end = self.config.fraction_at_start, self.config.fraction_at_end
        return math.ceil(round((start + difficulty * (end - start)) * len(self.buckets[level]), 6))

    def _shuffle_buckets(self) -> None:
        for level, bucket in self.buckets.items():
            random.Random(self.seed + (level + 1) * 1000003).shuffle(bucket)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "batches": self.batches, "bags": [bag.state_dict() for bag in self.bags]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.batches = state["steps"], state["batches"]
        for bag, saved in zip(self.bags, state["bags"], strict=True):
            bag.load_state_dict(saved)


class Mixture(Curriculum):
    """`sampler=mixture`: each level's share of a batch moves from the easy levels to the hard ones."""

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        super().__init__(levels, config, steps, seed, shuffle)
        self.first = max(self.low, config.initial_max_tool_calls)
        self.last = max(self.low, min(self.final, self.high))
        if self.last < self.first:
            raise InputError(
                f"sampler.initial_max_tool_calls={config.initial_max_tool_calls} is above the last level, {self.last}. "
                "Lower it."
            )
        if shuffle:
            self._shuffle_buckets()
        self.drawn_levels = [level for level in self.buckets if level <= self.last]
        self.bags = [ShuffleBag([self.buckets[k]], seed + (k + 1) * 2000033, shuffle) for k in self.drawn_levels]

    def shares(self, difficulty: float) -> list[float]:
        centre = self.first + difficulty * (self.last - self.first)
        return mixture_shares(
            self.drawn_levels, centre, self.config.mixture_sigma, self.config.mixture_min_prob_easiest
        )

    def draw(self, count: int, step: int) -> list[int]:
        difficulty, batch = self.difficulty(step), []
        counts = apportion(self.shares(difficulty), count)
        for level, bag, share in zip(self.drawn_levels, self.bags, counts, strict=True):
            bag.expose([max(1, self.exposed(level, difficulty))])
            batch += bag.draw(share)
        random.Random(self.seed + 9000001 + self.batches).shuffle(batch)
        self.batches += 1
        return batch


class Unlock(Curriculum):
    """`sampler=unlock`: draws evenly from the records in play, as levels join one after another."""

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        super().__init__(levels, config, steps, seed, shuffle)
        self._shuffle_buckets()
        self.bags = [ShuffleBag(list(self.buckets.values()), seed, shuffle)]

    def eligible(self, difficulty: float) -> list[int]:
        """How many records of each level are in play."""
        initial = self.config.initial_max_tool_calls
        stages = max(1, self.final - initial + 1)
        top = max(self.low, initial + min(stages - 1, math.floor(round(difficulty * stages, 9))))
        sizes, owed = [], self.config.min_total_tasks
        for level, bucket in self.buckets.items():
            sizes.append(max(self.exposed(level, difficulty), min(owed, len(bucket))) if level <= top else 0)
            owed -= len(bucket)
        return sizes if any(sizes) else [1, *sizes[1:]]

    def draw(self, count: int, step: int) -> list[int]:
        self.bags[0].expose(self.eligible(self.difficulty(step)))
        return self.bags[0].draw(count)
