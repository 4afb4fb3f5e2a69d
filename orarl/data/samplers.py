"""Which records a step draws: from one bag, one task at a time, from files by weight, by context or curriculum."""

import random
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, Protocol

from orarl.algorithm.prefix_groups import common_length, families
from orarl.data.bag import ShuffleBag
from orarl.data.curriculum import Mixture, Unlock, level_of
from orarl.data.settings import DataConfig, SamplerConfig
from orarl.errors import InputError
from orarl.types import Prompt, Record


class Sampler(Protocol):
    """Picks the records of a step, by their numbers."""

    @property
    def bags(self) -> Sequence[ShuffleBag]: ...

    def draw(self, count: int, step: int) -> list[int]:
        """`step` counts from 0."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def choose_pool(settings: SamplerConfig, records: Sequence[Record], seed: int) -> Sequence[Record]:
    """The records to train on. Numbers count the records as they were read, before any is dropped."""
    total = len(records)
    if outside := [number for number in settings.task_ids if not 0 <= number < total]:
        raise InputError(f"sampler.task_ids: there is no row {outside[0]}. Use 0 to {total - 1}.")
    pool = [records[number] for number in settings.task_ids]
    pool = pool or list(records[max(0, settings.start) : None if settings.end < 0 else settings.end])
    if not pool:
        raise InputError(
            f"sampler.start={settings.start} and sampler.end={settings.end} leave none of {total} records."
        )
    if settings.length is None:
        return pool
    generator = random.Random(seed)
    if settings.length > len(pool):
        return generator.choices(pool, k=settings.length)
    return [pool[number] for number in sorted(generator.sample(range(len(pool)), settings.length))]


def build_sampler(
    settings: SamplerConfig, data: DataConfig, records: Sequence[Record], steps: int, seed: int
) -> Sampler:
    if settings.name != "shuffle":
        kind = Mixture if settings.name == "mixture" else Unlock
        return kind(list(map(level_of, records)), settings, steps, seed, data.shuffle)
    if data.group_by_task:
        names = [str(record.fields.get("problem_type") or record.task) for record in records]
        return ByTask(_bags(names, seed, data.shuffle), data.prompts_per_step)
    if data.weights:
        bags = _bags([record.file for record in records], seed, data.shuffle)
        if empty := [path for number, path in enumerate(data.paths("train")) if number not in bags]:
            raise InputError(f"data.file_weights: no record of {empty[0]} was kept. Remove it and its weight.")
        return ByWeight(bags, data.weights)
    return ShuffleBag([range(len(records))], seed, data.shuffle)


def _bags(keys: Sequence[Any], seed: int, shuffle: bool) -> dict[Hashable, ShuffleBag]:
    pools: dict[Any, list[int]] = {key: [] for key in sorted(set(keys))}
    for index, key in enumerate(keys):
        pools[key].append(index)
    return {key: ShuffleBag([pool], seed + 1000003 * n, shuffle) for n, (key, pool) in enumerate(pools.items())}


class _SeveralBags:
    def __init__(self, bags: dict[Hashable, ShuffleBag]) -> None:
        self.bags = list(bags.values())
        self.taken = [0] * len(bags)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": list(self.taken), "bags": [bag.state_dict() for bag in self.bags]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.taken = list(state["taken"])
        for bag, saved in zip(self.bags, state["bags"], strict=True):
            bag.load_state_dict(saved)


class ByTask(_SeveralBags):
    """A batch holds one task. Tasks take turns in name order while they have a whole batch left in the epoch."""

    def __init__(self, bags: dict[Hashable, ShuffleBag], batch_size: int) -> None:
        super().__init__(bags)
        for name, bag in bags.items():
            if bag.sizes[0] < batch_size:
                raise InputError(
                    f"data.group_by_task: {name} has {bag.sizes[0]} records, fewer than data.prompts_per_step="
                    f"{batch_size}, so it would never be drawn. Add records, or lower that."
                )
        self.batches = [bag.sizes[0] // batch_size for bag in self.bags]

    def draw(self, count: int, step: int = 0) -> list[int]:
        if self.taken == self.batches:  # a new epoch; the partial batches are dropped
            self.taken = [0] * len(self.bags)
            for bag in self.bags:
                bag.remaining.clear()
        turn = min((n for n, taken in enumerate(self.taken) if taken < self.batches[n]), key=self.taken.__getitem__)
        self.taken[turn] += 1
        return self.bags[turn].draw(count)


class ByWeight(_SeveralBags):
    """Each record comes from the file that is furthest behind its share."""

    def __init__(self, bags: dict[Hashable, ShuffleBag], weights: Sequence[float]) -> None:
        super().__init__(bags)
        self.weights = weights

    def draw(self, count: int, step: int = 0) -> list[int]:
        drawn = []
        for _ in range(count):
            turn = min(range(len(self.bags)), key=lambda n: (self.taken[n] + 0.5) / self.weights[n])
            self.taken[turn] += 1
            drawn += self.bags[turn].draw(1)
        return drawn


class Together:
    """`data.draw_together`: a step's records are questions on one document or clip, as far as those come out even."""

    bags = ()

    def __init__(self, prompts: Sequence[Prompt], size: int, seed: int) -> None:
        places: dict[Prompt, list[int]] = {}
        for index, prompt in enumerate(prompts):
            places.setdefault(prompt, []).append(index)
        found = families(places, ignored=0 if any(prompt.media for prompt in places) else common_length(prompts))
        self.kin = [[index for prompt in members for index in places[prompt]] for members, _ in found]
        self.size, self.seed, self.count, self.taken = size, seed, len(prompts), 0
        self._epoch = lru_cache(maxsize=1)(self._order)

    def _order(self, epoch: int) -> list[int]:
        generator, size, steps, rest = (
            random.Random(self.seed + 1000003 * epoch),
            self.size,
            list[list[int]](),
            list[int](),
        )
        for members in generator.sample(self.kin, len(self.kin)):
            members, whole = generator.sample(members, len(members)), len(members) // size * size
            steps += [members[start : start + size] for start in range(0, whole, size)]
            rest += members[whole:]
        # The epoch's first records fill up the step that the last one left open.
        opening, rest = rest[: -epoch * self.count % size], rest[-epoch * self.count % size :]
        whole = len(rest) // size * size
        steps += [rest[start : start + size] for start in range(0, whole, size)]
        generator.shuffle(steps)
        return [*opening, *(index for step in steps for index in step), *rest[whole:]]

    def draw(self, count: int, step: int = 0) -> list[int]:
        places = (divmod(place, self.count) for place in range(self.taken, self.taken + count))
        self.taken += count
        return [self._epoch(epoch)[place] for epoch, place in places]

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self.taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.taken = state["taken"]
