"""OraRL's correction. Selection biases a group's advantages, so this centres them again and restores their scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.algorithm.groups import (
    EPS,
    BlockStatistics,
    broadcast_to_tokens,
    find_oracle_blocks,
    group_rms,
    require_columns,
    require_finite,
    row_means,
)
from orarl.batch import Metrics, with_columns

if TYPE_CHECKING:
    from verl import DataProto

MIN_POLICY_STD = 1e-3  # below this, a group's samples give no scale to restore


def correct_orarl_advantages(
    data: DataProto, *, post_selection_rms_min_scale: float = 0.25
) -> tuple[DataProto, Metrics]:
    """Rewrite `advantages` so that each group sums to 0, and its oracle is not negative.

    A group is also scaled down toward the root mean square that its policy rows had before selection.
    """
    if not 0 <= post_selection_rms_min_scale <= 1:
        raise ValueError(f"post_selection_rms_min_scale={post_selection_rms_min_scale} must lie in [0, 1].")
    if len(data) == 0:
        return data, {}
    row_advantages = row_means(data, "advantages")
    require_finite(row_advantages, "advantage")
    blocks = find_oracle_blocks(data)
    require_columns(data, ("orarl_policy_std", "orarl_policy_rms"))

    statistics = BlockStatistics()
    for block in blocks:
        advantages = row_advantages[block]  # [G, K], with the oracle last
        advantages = advantages - advantages.mean(1, keepdim=True)
        oracle_was_negative = advantages[:, -1] < 0
        advantages = _lift_oracle_to_zero(advantages)

        first_rows = block[:, :1]  # all rows of a group hold the same statistics
        samples_are_flat = data.batch["orarl_policy_std"][first_rows] < MIN_POLICY_STD
        rms = group_rms(advantages)
        scale = (data.batch["orarl_policy_rms"][first_rows] / (rms + EPS)).clamp(post_selection_rms_min_scale, 1)
        scale = scale.masked_fill(samples_are_flat | (rms <= EPS), 1)

        row_advantages[block] = advantages * scale
        statistics.add(scale=scale, oracle_was_negative=oracle_was_negative, samples_are_flat=samples_are_flat)

    return with_columns(data, advantages=broadcast_to_tokens(data, row_advantages)), {
        "orarl/post_selection_rms_scale": statistics.reduce("scale"),
        "orarl/post_selection_oracle_sign_projection": statistics.reduce("oracle_was_negative"),
        "orarl/post_selection_sigma_op_fallback": statistics.reduce("samples_are_flat"),
    }


def _lift_oracle_to_zero(advantages: Tensor) -> Tensor:  # [G, K], with the oracle last
    """Make a negative oracle advantage 0, and share it among the policy rows, so that the sum stays the same."""
    policy = advantages[:, :-1]
    oracle = advantages[:, -1:]
    deficit = oracle.clamp(max=0)
    return torch.cat([policy + deficit / max(1, policy.shape[1]), oracle - deficit], dim=1)
