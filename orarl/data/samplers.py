"""Which records a step draws: from one bag, one task at a time, from files by weight, or by shared prefix."""

import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

from orarl.algorithm.prefix_groups import common_prefix_length, find_prefix_groups
from orarl.data.bag import ShuffleBag, group_indices
from orarl.data.curriculum import Mixture, Unlock, record_level
from orarl.data.settings import DataConfig, SamplerConfig
from orarl.errors import InputError
from orarl.types import Prompt, Record

SEED_STRIDE = 1000003  # between the seeds of two bags or two epochs. Resumed runs depend on the value


class Sampler(Protocol):
    """Picks the records of each step, by their indices."""

    @property
    def bags(self) -> Sequence[ShuffleBag]:
        """Return the bags that the sampler draws from, through which a branch continues another run's epoch."""

    def draw(self, count: int, step: int) -> list[int]:
        """Return the indices of `count` records for a step, counted from 0."""

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's state as JSON values."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state, after which the sampler draws what the saved one would have."""


def choose_pool(settings: SamplerConfig, records: Sequence[Record], seed: int) -> Sequence[Record]:
    """Return the records to train on. The settings count records as they were read, before any is dropped."""
    pool = _selected_records(settings, records)
    if settings.length is None:
        return pool
    generator = random.Random(seed)
    if settings.length > len(pool):
        return generator.choices(pool, k=settings.length)
    indices = generator.sample(range(len(pool)), settings.length)
    return [pool[index] for index in sorted(indices)]


def _selected_records(settings: SamplerConfig, records: Sequence[Record]) -> list[Record]:
    """Return the records that `sampler.task_ids` lists, or else those from `sampler.start` to `sampler.end`."""
    total = len(records)
    for index in settings.task_ids:
        if not 0 <= index < total:
            raise InputError(f"sampler.task_ids: there is no row {index}. Use 0 to {total - 1}.")
    if settings.task_ids:
        return [records[index] for index in settings.task_ids]

    start = max(0, settings.start)
    end = total if settings.end < 0 else settings.end
    selected = list(records[start:end])
    if not selected:
        raise InputError(
            f"sampler.start={settings.start} and sampler.end={settings.end} leave none of {total} records."
        )
    return selected


def build_sampler(
    settings: SamplerConfig, data: DataConfig, records: Sequence[Record], steps: int, seed: int
) -> Sampler:
    """Return the sampler that the settings ask for. A curriculum spreads its schedule over `steps` steps."""
    if settings.name != "shuffle":
        curriculum = Mixture if settings.name == "mixture" else Unlock
        levels = [record_level(record) for record in records]
        return curriculum(levels, settings, steps=steps, seed=seed, shuffle=data.shuffle)

    if data.group_by_task:
        tasks = [str(record.fields.get("problem_type") or record.task) for record in records]
        return TaskGroupedSampler(_bag_for_each_key(tasks, seed, data.shuffle), data.batch_size)

    if data.weights:
        bags = _bag_for_each_key([record.file for record in records], seed, data.shuffle)
        for file_index, path in enumerate(data.paths("train")):
            if file_index not in bags:
                raise InputError(f"data.file_weights: no record of {path} was kept. Remove it and its weight.")
        return WeightedFileSampler(bags, data.weights)

    return ShuffleBag([range(len(records))], seed, data.shuffle)


def _bag_for_each_key(keys: Sequence[Any], seed: int, shuffle: bool) -> dict[Any, ShuffleBag]:
    """Map each distinct key, in sorted order, to a bag of the indices that have it."""
    bags = {}
    for bag_index, (key, indices) in enumerate(group_indices(keys).items()):
        bags[key] = ShuffleBag([indices], seed + SEED_STRIDE * bag_index, shuffle)
    return bags


class _MultiBagSampler:
    """The state of a sampler that takes turns among several bags."""

    def __init__(self, bags: dict[Any, ShuffleBag]) -> None:
        self.bags = list(bags.values())
        self.turns_taken = [0] * len(bags)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": list(self.turns_taken), "bags": [bag.state_dict() for bag in self.bags]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.turns_taken = list(state["taken"])
        for bag, bag_state in zip(self.bags, state["bags"], strict=True):
            bag.load_state_dict(bag_state)


class TaskGroupedSampler(_MultiBagSampler):
    """Implements `data.group_by_task`, in which a batch holds one task.

    The tasks take turns in name order, each for as long as it has a whole batch left in the epoch.
    """

    def __init__(self, bags: dict[str, ShuffleBag], batch_size: int) -> None:
        super().__init__(bags)
        self.batches_per_epoch = []
        for task, bag in bags.items():
            num_records = bag.sizes[0]
            if num_records < batch_size:
                raise InputError(
                    f"data.group_by_task: {task} has {num_records} records, fewer than data.prompts_per_step="
                    f"{batch_size}, so it would never be drawn. Add records, or lower that."
                )
            self.batches_per_epoch.append(num_records // batch_size)

    def draw(self, count: int, step: int = 0) -> list[int]:
        if self.turns_taken == self.batches_per_epoch:
            self._start_epoch()
        unfinished = [index for index, turns in enumerate(self.turns_taken) if turns < self.batches_per_epoch[index]]
        chosen = min(unfinished, key=lambda index: self.turns_taken[index])
        self.turns_taken[chosen] += 1
        return self.bags[chosen].draw(count)

    def _start_epoch(self) -> None:
        """Drop each task's partial batch, and let all tasks take turns again."""
        self.turns_taken = [0] * len(self.bags)
        for bag in self.bags:
            bag.end_cycle()


class WeightedFileSampler(_MultiBagSampler):
    """Implements `data.file_weights`, in which each record comes from the file that is furthest behind its share."""

    def __init__(self, bags: dict[int, ShuffleBag], weights: Sequence[float]) -> None:
        super().__init__(bags)
        self.weights = weights

    def draw(self, count: int, step: int = 0) -> list[int]:
        batch = []
        for _ in range(count):
            chosen = min(range(len(self.bags)), key=self._next_turn_due)
            self.turns_taken[chosen] += 1
            batch += self.bags[chosen].draw(1)
        return batch

    def _next_turn_due(self, file_index: int) -> float:
        """Return when the file is next due, on a clock where a file of weight w has w evenly spaced turns a unit."""
        return (self.turns_taken[file_index] + 0.5) / self.weights[file_index]


class Together:
    """Implements `data.draw_together`, in which a step's prompts share a prefix, such as a document or a clip.

    Each epoch is one permutation of the records, and the epochs follow each other with no gap. The order of an epoch
    depends only on the seed and the epoch, so the whole state is the number of records drawn.
    """

    bags = ()

    def __init__(self, prompts: Sequence[Prompt], batch_size: int, seed: int) -> None:
        self.prefix_groups = _indices_by_prefix_group(prompts)
        self.batch_size = batch_size
        self.seed = seed
        self.num_records = len(prompts)
        self.num_drawn = 0
        self._cached_epoch_order = lru_cache(maxsize=1)(self._epoch_order)

    def draw(self, count: int, step: int = 0) -> list[int]:
        batch = []
        for position in range(self.num_drawn, self.num_drawn + count):
            epoch, position_in_epoch = divmod(position, self.num_records)
            batch.append(self._cached_epoch_order(epoch)[position_in_epoch])
        self.num_drawn += count
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.num_drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.num_drawn = state["taken"]

    def _epoch_order(self, epoch: int) -> list[int]:
        """Return the epoch's permutation, in which as many batches as possible hold a single prefix group.

        Take batches of 4, and the groups `aaaaa` and `bbbbb`. Each group gives one whole batch and one leftover, so
        the first epoch may be `bbbb aaaa ab`. That leaves a batch half full. The second epoch completes it with its
        own leftovers, as in `ba aaaa bbbb`, so its whole batches still start where a step does.
        """
        generator = random.Random(self.seed + SEED_STRIDE * epoch)
        batches: list[list[int]] = []
        leftovers: list[int] = []
        for group in generator.sample(self.prefix_groups, len(self.prefix_groups)):
            shuffled_group = generator.sample(group, len(group))
            whole_batches, rest = _split_into_batches(shuffled_group, self.batch_size)
            batches += whole_batches
            leftovers += rest

        drawn_before = epoch * self.num_records
        num_open_slots = -drawn_before % self.batch_size
        mixed_batches, last_records = _split_into_batches(leftovers[num_open_slots:], self.batch_size)
        batches += mixed_batches
        generator.shuffle(batches)

        order = leftovers[:num_open_slots]
        for batch in batches:
            order += batch
        return order + last_records


def _indices_by_prefix_group(prompts: Sequence[Prompt]) -> list[list[int]]:
    """Return the indices of the prompts in each prefix group."""
    indices_by_prompt: dict[Prompt, list[int]] = {}
    for index, prompt in enumerate(prompts):
        indices_by_prompt.setdefault(prompt, []).append(index)

    # What all text prompts open with, such as a system prompt, is no reason to draw them together.
    has_media = any(prompt.media for prompt in indices_by_prompt)
    ignored_tokens = 0 if has_media else common_prefix_length([prompt.ids for prompt in prompts])

    groups = []
    for group in find_prefix_groups(indices_by_prompt, ignored_tokens):
        indices: list[int] = []
        for prompt in group.prompts:
            indices += indices_by_prompt[prompt]
        groups.append(indices)
    return groups


def _split_into_batches(indices: list[int], batch_size: int) -> tuple[list[list[int]], list[int]]:
    """Return the whole batches that the indices fill, and the indices that are left over."""
    end = len(indices) - len(indices) % batch_size
    batches = [indices[start : start + batch_size] for start in range(0, end, batch_size)]
    return batches, indices[end:]
