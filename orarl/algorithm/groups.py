"""Rows grouped by id, and the per-row values and per-group statistics that the stages work on.

Groups may differ in size, and their rows need not be adjacent. So the maths runs on blocks: all groups of one size K,
as a [G, K] tensor of row indices. `rewards[block]` gathers their rewards, and `advantages[block] = ...` scatters the
results back. Statistics are float64.

Shapes: B rows, R response length, G groups, K rows per group.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.batch import Metrics
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto

EPS = 1e-6  # added to a divisor that may be 0
FLAT_TOLERANCE = 1e-6  # rewards that differ by less are equal up to rounding; relative for rewards above 1
GROUP_COLUMNS = {"task": ("uid",), "run": ("uid", "run_id"), "step": ("uid", "turn")}  # for each `group_by`


# Finding groups


def find_groups(data: DataProto, group_by: str = "task") -> list[list[int]]:
    """List the rows of each prompt draw (`task`), of each episode (`run`), or of each turn of a draw (`step`)."""
    if group_by not in GROUP_COLUMNS:
        raise ValueError(f"group_by={group_by!r} is not one of {', '.join(GROUP_COLUMNS)}.")
    names = GROUP_COLUMNS[group_by]
    require_columns(data, non_tensors=names)
    columns = [data.non_tensor_batch[name] for name in names]
    keys = zip(*columns, strict=True)
    return list(group_rows(keys).values())


def stack_into_blocks(groups: Iterable[list[int]]) -> list[Tensor]:  # each [G, K]
    """Stack the groups of each size into one block of row indices."""
    groups_by_size: dict[int, list[list[int]]] = {}
    for rows in groups:
        groups_by_size.setdefault(len(rows), []).append(rows)
    return [torch.tensor(same_size) for same_size in groups_by_size.values()]


def split_oracle(uid: Hashable, rows: list[int], is_oracle: list[bool]) -> tuple[list[int], int]:
    """Return a group's policy rows, and its oracle row, of which it must have exactly one."""
    oracle_rows = [row for row in rows if is_oracle[row]]
    if len(oracle_rows) != 1:
        raise ValueError(f"The group {uid!r} has {len(oracle_rows)} oracle rows, and needs exactly 1.")
    policy_rows = [row for row in rows if not is_oracle[row]]
    return policy_rows, oracle_rows[0]


def find_oracle_blocks(data: DataProto) -> list[Tensor]:  # each [G, K]
    """Return the batch's blocks, with each group's oracle in the last column."""
    require_columns(data, non_tensors=("uid", "is_oracle_row"))
    is_oracle = np.asarray(data.non_tensor_batch["is_oracle_row"]).astype(bool).tolist()
    groups = []
    for uid, rows in group_rows(data.non_tensor_batch["uid"]).items():
        policy_rows, oracle_row = split_oracle(uid, rows, is_oracle)
        groups.append([*policy_rows, oracle_row])
    return stack_into_blocks(groups)


# Checks


def require_columns(data: DataProto, tensors: Iterable[str] = (), non_tensors: Iterable[str] = ()) -> None:
    """Check that the batch has these columns."""
    present = () if data.batch is None else data.batch.keys()
    missing = sorted(name for name in tensors if name not in present)
    if missing:
        raise ValueError(f"The batch lacks {missing}.")
    for name in non_tensors:
        if name not in data.non_tensor_batch:
            raise ValueError(f"The non_tensor_batch lacks {name!r}.")


def require_finite(values: Tensor, name: str) -> None:
    """Check that no value is NaN or infinite."""
    is_finite = values.isfinite()
    if not is_finite.all():
        index = (~is_finite).nonzero()[0].tolist()
        raise ValueError(f"There is a non-finite {name} at index {index}: {values[tuple(index)].item()}.")


# Between tokens and rows


def row_rewards(data: DataProto, column: str = "token_level_rewards") -> Tensor:  # [B]
    """Return each row's reward, which is the sum over its tokens."""
    require_columns(data, tensors=(column, "response_mask"))
    rewards = data.batch[column].detach().sum(1, dtype=torch.float64)
    require_finite(rewards, "reward")
    return rewards


def row_means(data: DataProto, column: str) -> Tensor:  # [B]
    """Return the mean of a token column over each row's loss tokens, or 0 for a row that has none."""
    require_columns(data, tensors=(column, "response_mask"))
    mask = data.batch["response_mask"].bool()
    sums = data.batch[column].detach().where(mask, 0).sum(1, dtype=torch.float64)
    return sums / mask.count_nonzero(1).clamp(min=1)


def broadcast_to_tokens(data: DataProto, values: Tensor) -> Tensor:  # [B] -> [B, R]
    """Put each row's value on its loss tokens, and 0 on its other tokens."""
    return values.float()[:, None].where(data.batch["response_mask"].bool(), 0)


# Statistics of a block


def is_flat(rewards: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    """Return which groups have rewards that differ by no more than rounding."""
    reward_range = rewards.amax(1, keepdim=True) - rewards.amin(1, keepdim=True)
    magnitude = rewards.abs().amax(1, keepdim=True).clamp(min=1)
    return reward_range <= FLAT_TOLERANCE * magnitude


def center(rewards: Tensor) -> Tensor:  # [G, K]
    """Subtract each group's mean. A flat group becomes exactly 0."""
    return (rewards - rewards.mean(1, keepdim=True)).masked_fill(is_flat(rewards), 0)


def leave_one_out(rewards: Tensor) -> Tensor:  # [..., K]
    """Subtract from each reward the mean of the others in its group. A row that is alone gets 0."""
    count = rewards.shape[-1]
    return (rewards - rewards.mean(-1, keepdim=True)) * count / max(1, count - 1)


def group_std(rewards: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    """Return the sample standard deviation, which is exactly 0 for a flat group."""
    degrees_of_freedom = max(1, rewards.shape[1] - 1)
    return (center(rewards).square().sum(1, keepdim=True) / degrees_of_freedom).sqrt()


def group_rms(values: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    """Return the root mean square."""
    return values.square().mean(1, keepdim=True).sqrt()


class BlockStatistics:
    """Named values that are collected block by block, and then reduced to metrics. With no values, a metric is 0."""

    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = {}

    def add(self, **values: Tensor) -> None:
        """Collect one block's values, which may have any shape."""
        for name, value in values.items():
            self._values.setdefault(name, []).append(value.double().flatten())

    def reduce(self, name: str, reduction: Callable[[Tensor], Tensor] = torch.mean) -> float:
        """Return the mean, or another reduction, of all values that were collected under a name."""
        values = torch.cat(self._values.get(name, [torch.zeros(0)]))
        return reduction(values).item() if len(values) else 0.0

    def summarize(self, prefix: str) -> Metrics:
        """Return the mean, the maximum and the minimum under every name."""
        metrics = {}
        for name in self._values:
            metrics[f"{prefix}/{name}/mean"] = self.reduce(name)
            metrics[f"{prefix}/{name}/max"] = self.reduce(name, torch.max)
            metrics[f"{prefix}/{name}/min"] = self.reduce(name, torch.min)
        return metrics
