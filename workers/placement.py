"""Assign groups of rows to ranks, so that each rank gets about the same number of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.runtime.grouping import group_rows
from orarl.types import Prompt

if TYPE_CHECKING:
    from verl import DataProto

MAX_IMBALANCE = 1.25  # a prefix group stays on one rank if it takes at most this multiple of an even share


class _Unit(NamedTuple):
    """Groups that go to the same rank."""

    groups: list[int]
    tokens: int


def balance(costs: Sequence[int], world_size: int, pinned: Mapping[int, int] | None = None) -> list[int]:
    """Return a rank for each item. `pinned` maps the indices of some items to the ranks that they must have.

    The other items go, costliest first, to the rank with the least load so far.
    """
    ranks = dict(pinned or {})
    loads = [0] * world_size
    for index, rank in ranks.items():
        loads[rank] += costs[index]
    unpinned = [index for index in range(len(costs)) if index not in ranks]
    for index in sorted(unpinned, key=lambda index: -costs[index]):
        ranks[index] = loads.index(min(loads))
        loads[ranks[index]] += costs[index]
    return [ranks[index] for index in range(len(costs))]


def assign_groups(
    prompts: Sequence[Prompt], costs: Sequence[int], world_size: int, pinned: Mapping[int, int] | None = None
) -> list[int]:
    """Return a rank for each group, given its prompt and its cost in tokens.

    Prompts with a shared prefix stay on one rank, which then computes the prefix once, unless that overloads the rank.
    """
    if world_size == 1:
        return [0] * len(prompts)
    pinned = pinned or {}
    groups_of_prompt = group_rows(prompts)
    prefix_groups: list[tuple[_Unit, int]] = []
    for members, prefix_length in find_prefix_groups(prompts):
        groups = [group for prompt in members for group in groups_of_prompt[prompt]]
        tokens = sum(costs[group] for group in groups) - prefix_length * (len(groups) - 1)
        prefix_groups.append((_Unit(groups, tokens), prefix_length))
    total_tokens = sum(unit.tokens for unit, _ in prefix_groups)

    units = []
    for unit, prefix_length in prefix_groups:
        fits_one_rank = unit.tokens * world_size <= MAX_IMBALANCE * total_tokens
        has_pinned_group = any(group in pinned for group in unit.groups)
        if prefix_length and fits_one_rank and not has_pinned_group:
            units.append(unit)
        else:
            units.extend(_Unit([group], costs[group]) for group in unit.groups)
    units.sort()

    pinned_units = {index: pinned[unit.groups[0]] for index, unit in enumerate(units) if unit.groups[0] in pinned}
    unit_ranks = balance([unit.tokens for unit in units], world_size, pinned_units)
    ranks = [0] * len(prompts)
    for unit, rank in zip(units, unit_ranks, strict=True):
        for group in unit.groups:
            ranks[group] = rank
    return ranks


def assign_rows(data: DataProto, world_size: int) -> np.ndarray:  # [B]
    """Return each row's rank, by the tokens that its group has now. A group is never split.

    A group with media stays on the rank that sampled it, which holds its decoded frames and vision features.
    """
    columns = data.non_tensor_batch
    response_lengths = data.batch["attention_mask"].sum(1).numpy()  # [B]
    groups = list(group_rows(columns["uid"]).values())
    prompts = []
    costs = []
    pinned = {}
    for index, rows in enumerate(groups):
        prompt = columns["prompt"][rows[0]]
        prompt_tokens = sum(distinct.length for distinct in set(columns["prompt"][rows]))
        prompts.append(prompt)
        costs.append(prompt_tokens + response_lengths[rows].sum())
        if prompt.media:
            pinned[index] = columns["rank"][rows[0]]

    ranks = np.zeros(len(data), dtype=np.int64)
    for rows, rank in zip(groups, assign_groups(prompts, costs, world_size, pinned), strict=True):
        ranks[rows] = rank
    return ranks
