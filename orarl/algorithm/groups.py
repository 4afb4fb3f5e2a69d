"""Rows grouped by id, and the per-row values that the stages work on. Statistics are float64."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.batch import Metrics

if TYPE_CHECKING:
    from verl import DataProto

EPS = 1e-6
GROUP_COLUMNS = {"task": (), "run": ("run_id",), "step": ("turn",)}


def group_rows(keys: Iterable[Hashable], among: Iterable[bool] | None = None) -> dict[Hashable, list[int]]:
    """The rows of each key, in order of first appearance. `among` leaves rows out."""
    pairs = zip(keys, among, strict=True) if among is not None else ((key, True) for key in keys)
    groups: dict[Hashable, list[int]] = {}
    for row, (key, wanted) in enumerate(pairs):
        if wanted:
            groups.setdefault(key, []).append(row)
    return groups


def blocks(groups: Iterable[list[int]]) -> list[Tensor]:  # each [G, K] of row indices
    """Groups stacked by size, so that the maths runs on rectangles however ragged or scattered the batch is."""
    by_size: dict[int, list[list[int]]] = {}
    for rows in groups:
        by_size.setdefault(len(rows), []).append(rows)
    return [torch.tensor(rows) for rows in by_size.values()]


def groups_by(data: DataProto, group_by: str = "task") -> list[list[int]]:
    """Groups of one prompt draw (`task`), of one episode (`run`), or of one turn of all its episodes (`step`)."""
    if group_by not in GROUP_COLUMNS:
        raise ValueError(f"group_by={group_by!r} is not one of {', '.join(GROUP_COLUMNS)}")
    names = ("uid", *GROUP_COLUMNS[group_by])
    require(data, non_tensors=names)
    return list(group_rows(zip(*(data.non_tensor_batch[name] for name in names), strict=True)).values())


def require(data: DataProto, tensors: Iterable[str] = (), non_tensors: Iterable[str] = ()) -> None:
    present = () if data.batch is None else data.batch.keys()
    if missing := sorted(name for name in tensors if name not in present):
        raise ValueError(f"batch lacks {missing}")
    for name in non_tensors:
        if name not in data.non_tensor_batch:
            raise ValueError(f"non_tensor_batch lacks {name!r}")


def split_oracle(uid: Hashable, rows: list[int], is_oracle: list[bool]) -> tuple[list[int], int]:
    """A group's policy rows and its one oracle row."""
    oracles = [row for row in rows if is_oracle[row]]
    if len(oracles) != 1:
        raise ValueError(f"group {uid!r} has {len(oracles)} oracle rows; it needs exactly 1")
    return [row for row in rows if not is_oracle[row]], oracles[0]


def oracle_blocks(data: DataProto) -> list[Tensor]:  # each [G, K], the oracle in the last column
    require(data, non_tensors=("uid", "is_oracle_row"))
    flags = np.asarray(data.non_tensor_batch["is_oracle_row"]).astype(bool).tolist()
    parts = (split_oracle(uid, rows, flags) for uid, rows in group_rows(data.non_tensor_batch["uid"]).items())
    return blocks([*policy, oracle] for policy, oracle in parts)


def row_rewards(data: DataProto, column: str = "token_level_rewards") -> Tensor:  # [B]
    require(data, tensors=(column, "response_mask"))
    rewards = data.batch[column].detach().sum(1, dtype=torch.float64)
    require_finite(rewards, "reward")
    return rewards


def row_means(data: DataProto, column: str) -> Tensor:  # [B]
    """The mean of a token column over each row's loss tokens; 0 for a row with none."""
    require(data, tensors=(column, "response_mask"))
    mask = data.batch["response_mask"].bool()
    total = data.batch[column].detach().where(mask, 0).sum(1, dtype=torch.float64)
    return total / mask.count_nonzero(1).clamp(min=1)


def spread(data: DataProto, values: Tensor) -> Tensor:  # [B] -> [B, R]
    """Each row's value on its loss tokens."""
    return values.float()[:, None].where(data.batch["response_mask"].bool(), 0)


def require_finite(values: Tensor, name: str) -> None:
    if not values.isfinite().all():
        where = (~values.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"non-finite {name} at index {where}: {values[tuple(where)].item()}")


def is_flat(rewards: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    """Groups whose rewards differ by no more than rounding."""
    width = rewards.amax(1, keepdim=True) - rewards.amin(1, keepdim=True)
    return width <= 1e-6 * rewards.abs().amax(1, keepdim=True).clamp(min=1)


def centered(rewards: Tensor) -> Tensor:  # [G, K]
    """Rewards minus their group's mean; exactly 0 in a flat group."""
    return (rewards - rewards.mean(1, keepdim=True)).masked_fill(is_flat(rewards), 0)


def leave_one_out(rewards: Tensor) -> Tensor:  # [..., K]
    """Each reward minus the mean of the others in its group; 0 for a row alone."""
    count = rewards.shape[-1]
    return (rewards - rewards.mean(-1, keepdim=True)) * count / max(1, count - 1)


def std(rewards: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    """The sample standard deviation; exactly 0 for a flat group."""
    return (centered(rewards).square().sum(1, keepdim=True) / max(1, rewards.shape[1] - 1)).sqrt()


def rms(values: Tensor) -> Tensor:  # [G, K] -> [G, 1]
    return values.square().mean(1, keepdim=True).sqrt()


class Tally:
    """Gathers per-group values block by block, and reduces them to metrics. With no values a reduction is 0."""

    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = {}

    def add(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.values.setdefault(name, []).append(value.double().flatten())

    def reduce(self, name: str, how: str = "mean") -> float:
        values = torch.cat(self.values.get(name, [torch.zeros(0)]))
        return getattr(values, how)().item() if len(values) else 0.0

    def summary(self, prefix: str) -> Metrics:
        hows = ("mean", "max", "min")
        return {f"{prefix}/{name}/{how}": self.reduce(name, how) for name in self.values for how in hows}
