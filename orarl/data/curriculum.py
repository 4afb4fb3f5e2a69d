"""Samplers that go from easy records to hard ones: a moving mixture of levels, or levels that unlock in turn."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from orarl.data.bag import ShuffleBag, group_indices
from orarl.data.settings import SamplerConfig
from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.types import Record

MAX_LEVEL_DIGITS = 9
# Each use of randomness has a seed of its own, which these derive from the run's. Resumed runs depend on the values.
BUCKET_SEED_STRIDE = 1000003
BAG_SEED_STRIDE = 2000033
BATCH_SEED_OFFSET = 9000001


def record_level(record: Record) -> int:
    """Return a record's `level` field, or else the number of its teacher's tool calls."""
    level = record.fields.get("level")
    if level is None:
        calls = teacher_calls(record)
        if calls is None:
            raise InputError(f"{record.where} has neither a level nor tool_calls. Add one, or use sampler=shuffle.")
        return len(calls)

    digits = str(level).strip().removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) <= MAX_LEVEL_DIGITS):
        raise InputError(f"{record.where}: its level is {brief(level)}. Use a whole number from 0.")
    return int(digits)


def mixture_shares(levels: Sequence[int], centre: float, sigma: float, min_easiest_share: float) -> list[float]:
    """Return each level's share of a batch, from a Gaussian over the levels. The shares sum to 1.

    The first level gets at least `min_easiest_share`. With a `sigma` of 0, the nearest level gets everything.
    """
    squared_distances = (np.array(levels) - centre) ** 2
    if sigma <= 0 or sigma * sigma == 0:  # the square of a tiny sigma underflows
        nearest = squared_distances.argmin()
        return [float(index == nearest) for index in range(len(levels))]

    # Subtracting the least distance keeps one term at 1, so the sum is never 0.
    with np.errstate(over="ignore"):
        shares = np.exp(-(squared_distances - squared_distances.min()) / (2 * sigma * sigma))
    shares /= shares.sum()
    if shares[0] < min_easiest_share:
        other_shares = shares[1:] * (1 - min_easiest_share) / (1 - shares[0])
        shares = np.append(min_easiest_share, other_shares)
    return shares.tolist()


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Split `total` into whole counts in proportion to `shares`, by the largest remainder method.

    Among equal remainders the first wins. If no share is positive, all count alike.
    """
    total = max(total, 0)
    weights = np.maximum(shares, 0.0) if max(shares) > 0 else np.ones(len(shares))
    # Rounding keeps a float's last bits from deciding a count or a tie.
    exact_counts = np.round(total * weights / weights.sum(), 9)
    counts = exact_counts.astype(int)
    remainders = np.round(exact_counts - counts, 9)
    largest_first = np.argsort(-remainders, kind="stable")
    num_leftovers = total - counts.sum()
    counts[largest_first[:num_leftovers]] += 1
    return counts.tolist()


class Curriculum:
    """A sampler whose difficulty rises from 0 to 1 over the run, and with it the number of records in play.

    `levels` holds each record's level. A bucket holds the records of one level, of which the first are in play.
    """

    bags: list[ShuffleBag]

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        self.levels = levels
        self.config = config
        self.steps = steps
        self.seed = seed
        self.buckets: dict[int, list[int]] = group_indices(levels)
        self.lowest_level = min(self.buckets)
        self.highest_level = max(self.buckets)
        self.final_level = self.highest_level if config.final_max_tool_calls is None else config.final_max_tool_calls
        self.batches_drawn = 0

    def difficulty(self, step: int) -> float:
        """Return the difficulty at a step, counted from 0. It stays at 1 in a run that is extended."""
        if self.steps <= 1:
            return 1.0
        progress = step / (self.steps - 1)
        return min(1.0, max(0.0, progress))

    def num_in_play(self, level: int, difficulty: float) -> int:
        """Return how many records of a level may be drawn at this difficulty."""
        start = self.config.fraction_at_start
        end = self.config.fraction_at_end
        fraction = start + difficulty * (end - start)
        return math.ceil(round(fraction * len(self.buckets[level]), 6))  # 3.0000000001 records are 3

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state as JSON values. It includes the schedule's length, which a resumed run keeps."""
        return {"steps": self.steps, "batches": self.batches_drawn, "bags": [bag.state_dict() for bag in self.bags]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""
        self.steps = state["steps"]
        self.batches_drawn = state["batches"]
        for bag, bag_state in zip(self.bags, state["bags"], strict=True):
            bag.load_state_dict(bag_state)

    def _shuffle_buckets(self) -> None:
        for level, bucket in self.buckets.items():
            random.Random(self.seed + (level + 1) * BUCKET_SEED_STRIDE).shuffle(bucket)


class Mixture(Curriculum):
    """Implements `sampler=mixture`, in which the bulk of each batch moves from the easy levels to the hard ones."""

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        super().__init__(levels, config, steps, seed, shuffle)
        self.first_level = max(self.lowest_level, config.initial_max_tool_calls)
        self.last_level = max(self.lowest_level, min(self.final_level, self.highest_level))
        if self.last_level < self.first_level:
            raise InputError(
                f"sampler.initial_max_tool_calls={config.initial_max_tool_calls} is above the last level, "
                f"{self.last_level}. Lower it."
            )
        if shuffle:
            self._shuffle_buckets()

        self.drawn_levels = [level for level in self.buckets if level <= self.last_level]
        self.bags = []
        for level in self.drawn_levels:
            bag_seed = seed + (level + 1) * BAG_SEED_STRIDE
            self.bags.append(ShuffleBag([self.buckets[level]], bag_seed, shuffle))

    def shares(self, difficulty: float) -> list[float]:
        """Return the share of a batch that each of `drawn_levels` gets at this difficulty."""
        centre = self.first_level + difficulty * (self.last_level - self.first_level)
        return mixture_shares(
            self.drawn_levels,
            centre,
            sigma=self.config.mixture_sigma,
            min_easiest_share=self.config.mixture_min_prob_easiest,
        )

    def draw(self, count: int, step: int) -> list[int]:
        """Return the indices of a batch, which holds each level in its share."""
        difficulty = self.difficulty(step)
        counts = apportion(self.shares(difficulty), count)
        batch: list[int] = []
        for level, bag, level_count in zip(self.drawn_levels, self.bags, counts, strict=True):
            bag.resize([max(1, self.num_in_play(level, difficulty))])
            batch += bag.draw(level_count)
        random.Random(self.seed + BATCH_SEED_OFFSET + self.batches_drawn).shuffle(batch)
        self.batches_drawn += 1
        return batch


class Unlock(Curriculum):
    """Implements `sampler=unlock`, which draws evenly from the records in play, as levels join one after another."""

    def __init__(self, levels: Sequence[int], config: SamplerConfig, steps: int, seed: int, shuffle: bool) -> None:
        super().__init__(levels, config, steps, seed, shuffle)
        self._shuffle_buckets()
        self.bags = [ShuffleBag(list(self.buckets.values()), seed, shuffle)]

    def pool_sizes(self, difficulty: float) -> list[int]:
        """Return how many records of each level are in play. At least one record always is."""
        top_level = self._highest_unlocked_level(difficulty)
        still_required = self.config.min_total_tasks  # the easiest levels supply these
        sizes = []
        for level, bucket in self.buckets.items():
            if level <= top_level:
                required = min(still_required, len(bucket))
                sizes.append(max(self.num_in_play(level, difficulty), required))
            else:
                sizes.append(0)
            still_required -= len(bucket)
        if not any(sizes):
            sizes[0] = 1
        return sizes

    def draw(self, count: int, step: int) -> list[int]:
        """Return the indices of a batch, from all the records in play at this step."""
        bag = self.bags[0]
        bag.resize(self.pool_sizes(self.difficulty(step)))
        return bag.draw(count)

    def _highest_unlocked_level(self, difficulty: float) -> int:
        """Divide the run into equal stages, one for each level, and return the level of this difficulty's stage."""
        initial_level = self.config.initial_max_tool_calls
        num_stages = max(1, self.final_level - initial_level + 1)
        stage = min(num_stages - 1, math.floor(round(difficulty * num_stages, 9)))
        return max(self.lowest_level, initial_level + stage)
