"""OraRL's correction: selection biases a group's advantages, so centre them again and restore their scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from orarl.algorithm.groups import EPS, Tally, oracle_blocks, require, require_finite, rms, row_means, spread
from orarl.batch import Metrics, with_columns

if TYPE_CHECKING:
    from verl import DataProto


def correct_orarl_advantages(
    data: DataProto, *, post_selection_rms_min_scale: float = 0.25
) -> tuple[DataProto, Metrics]:
    """Rewrite `advantages`: each group sums to 0, its oracle is not negative, and its rms is near the policy's own."""
    if not 0 <= post_selection_rms_min_scale <= 1:
        raise ValueError(f"post_selection_rms_min_scale={post_selection_rms_min_scale} must lie in [0, 1]")
    if len(data) == 0:
        return data, {}
    values = row_means(data, "advantages")
    require_finite(values, "advantage")
    groups, tally = oracle_blocks(data), Tally()
    require(data, ("orarl_policy_std", "orarl_policy_rms"))
    for rows in groups:
        kept = values[rows] - values[rows].mean(1, keepdim=True)  # [G, K], the oracle last
        deficit = kept[:, -1:].clamp(max=0)
        kept = torch.cat([kept[:, :-1] + deficit / max(1, rows.shape[1] - 1), kept[:, -1:] - deficit], dim=1)

        no_spread = data.batch["orarl_policy_std"][rows[:, :1]] < 1e-3
        scale = (data.batch["orarl_policy_rms"][rows[:, :1]] / (rms(kept) + EPS)).clamp(post_selection_rms_min_scale, 1)
        scale = scale.masked_fill(no_spread | (rms(kept) <= EPS), 1)
        values[rows] = kept * scale
        tally.add(rms_scale=scale, oracle_sign_projection=deficit < 0, sigma_op_fallback=no_spread)
    metrics = {f"orarl/post_selection_{name}": tally.reduce(name) for name in tally.values}
    return with_columns(data, advantages=spread(data, values)), metrics
