"""OraRL's advantages: the oracle stays out of the baseline, and gets a capped advantage of its own."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.algorithm.groups import EPS, Tally, centered, oracle_blocks, rms, row_rewards, spread, std
from orarl.batch import Metrics, with_columns

if TYPE_CHECKING:
    from verl import DataProto


def compute_orarl_advantages(
    data: DataProto,
    *,
    directional_gain: bool = True,
    directional_gain_gamma: float = 0.25,
    detached_oracle: bool = True,
    oracle_reward_gate_beta: float = 2.0,
    detached_oracle_advantage_scale: float = 2.0,
    detached_oracle_match_best_ratio: float = 1.2,
    detached_oracle_match_best_min: float = 0.05,
    detached_oracle_match_best_max: float = 1.0,
) -> tuple[DataProto, Metrics]:
    """Add `advantages`, and the two group statistics that `correct_orarl_advantages` needs.

    Every group holds one oracle and at least one policy row. Where rewards carry a penalty, `token_level_scores` holds
    the raw ones. Without `detached_oracle` the oracle is one more row of the baseline: the paper's ablation.
    """
    low, high = detached_oracle_match_best_min, detached_oracle_match_best_max
    for name, value in {
        "directional_gain_gamma": directional_gain_gamma,
        "oracle_reward_gate_beta": oracle_reward_gate_beta,
        "detached_oracle_advantage_scale": detached_oracle_advantage_scale,
        "detached_oracle_match_best_ratio": detached_oracle_match_best_ratio,
    }.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name}={value} must be finite and positive")
    if not 0 <= low <= high:
        raise ValueError(f"detached_oracle_match_best_min={low} must lie between 0 and the max, {high}")
    if len(data) == 0:
        return data, {}

    all_rewards = row_rewards(data)
    all_raw = row_rewards(data, "token_level_scores") if "token_level_scores" in data.batch else all_rewards
    values, policy_std, policy_rms = (torch.zeros_like(all_rewards) for _ in range(3))
    tally = Tally()
    for rows in oracle_blocks(data):
        if rows.shape[1] < 2:
            raise ValueError(f"group {data.non_tensor_batch['uid'][int(rows[0, 0])]!r} has no policy rows")
        rewards, raw = all_rewards[rows], all_raw[rows]  # [G, n + 1], the oracle last
        gain = (std(rewards) / (std(rewards[:, :-1]) + EPS)).pow(directional_gain_gamma).clamp(1, 4)
        gain = gain if directional_gain else torch.ones_like(gain)
        gate = _gate(raw).pow(oracle_reward_gate_beta)
        if detached_oracle:
            policy = _amplify(centered(rewards[:, :-1]), gain)
            cap = (detached_oracle_match_best_ratio * policy.amax(1, keepdim=True).clamp(min=0)).clamp(low, high)
            oracle = torch.minimum(detached_oracle_advantage_scale * gate, cap)
        else:
            policy, oracle = _amplify(centered(rewards), gain).tensor_split([-1], dim=1)
        values[rows] = torch.cat([policy, oracle], dim=1)
        policy_std[rows], policy_rms[rows] = std(raw[:, :-1]), rms(policy)
        tally.add(gain=gain, gate=gate, oracle=oracle, flipped=policy * centered(rewards)[:, :-1] < 0)

    advantages = spread(data, values)
    result = with_columns(
        data,
        advantages=advantages,
        returns=advantages.clone(),
        orarl_policy_std=policy_std,
        orarl_policy_rms=policy_rms,
    )
    return result, {
        "orarl/directional_gain_mean": tally.reduce("gain"),
        "orarl/directional_gain_max": tally.reduce("gain", "max"),
        "orarl/detached_w_mean": tally.reduce("gate"),
        "orarl/detached_a_oracle_mean": tally.reduce("oracle"),
        "orarl/sign_flip_rate": tally.reduce("flipped"),
    }


def _amplify(centred: Tensor, gain: Tensor) -> Tensor:  # [G, n], [G, 1]
    """Scale the rows above the mean by `gain`, then centre again."""
    scaled = torch.where(centred > 0, gain * centred, centred)
    return scaled - scaled.mean(1, keepdim=True)


def _gate(rewards: Tensor) -> Tensor:  # [G, n + 1] -> [G, 1]
    """The share of the oracle's reward that the policy has yet to reach."""
    oracle = rewards[:, -1:]
    return ((oracle - rewards[:, :-1].mean(1, keepdim=True)) / (oracle.abs() + EPS)).nan_to_num(0).clamp(0, 1)
