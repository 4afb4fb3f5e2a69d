"""Keep a group's oracle only where its samples teach nothing by themselves.

Where samples differ, RL moves toward the response with the best expected reward, and an oracle would pull it back to
the likeliest label. Where they all fail alike, RL has no gradient, and the oracle is all that there is to learn from.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from orarl.algorithm.groups import is_flat, row_rewards
from orarl.batch import Metrics, oracle_rows, take
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto


def keep_oracles_of_stalled_groups(data: DataProto) -> tuple[DataProto, Metrics]:
    """Drop each oracle row, unless its group's samples all have one reward, and the oracle's is higher."""
    rewards = row_rewards(data)
    is_oracle = oracle_rows(data)
    keep = ~is_oracle
    groups = group_rows(data.non_tensor_batch["uid"])
    for rows in groups.values():
        samples = rewards[[row for row in rows if not is_oracle[row]]]
        for oracle in (row for row in rows if is_oracle[row]):
            keep[oracle] = _is_stalled(samples, rewards[oracle])
    stalled_groups = int((keep & is_oracle).sum())
    return take(data, keep), {"orarl/fallback_share": stalled_groups / len(groups)}


def _is_stalled(samples: torch.Tensor, oracle: torch.Tensor) -> bool:
    if not len(samples):
        return False
    with_oracle = torch.cat([samples, oracle[None]])
    return bool(is_flat(samples[None]) and oracle > samples.max() and not is_flat(with_oracle[None]))
