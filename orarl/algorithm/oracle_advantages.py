"""OraRL's advantages. The oracle stays out of the baseline, and gets a separate, capped advantage."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.algorithm.groups import (
    EPS,
    BlockStatistics,
    broadcast_to_tokens,
    center,
    find_oracle_blocks,
    group_rms,
    group_std,
    row_rewards,
)
from orarl.batch import Metrics, with_columns

if TYPE_CHECKING:
    from verl import DataProto

MAX_GAIN = 4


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
    the raw ones. Without `detached_oracle` the oracle is one more row of the baseline, as in the paper's ablation.
    """
    _require_positive(
        directional_gain_gamma=directional_gain_gamma,
        oracle_reward_gate_beta=oracle_reward_gate_beta,
        detached_oracle_advantage_scale=detached_oracle_advantage_scale,
        detached_oracle_match_best_ratio=detached_oracle_match_best_ratio,
    )
    min_cap = detached_oracle_match_best_min
    max_cap = detached_oracle_match_best_max
    if not 0 <= min_cap <= max_cap:
        raise ValueError(f"detached_oracle_match_best_min={min_cap} must lie between 0 and the max, {max_cap}.")
    if len(data) == 0:
        return data, {}

    all_rewards = row_rewards(data)
    all_raw_rewards = row_rewards(data, "token_level_scores") if "token_level_scores" in data.batch else all_rewards
    row_advantages = torch.zeros_like(all_rewards)
    policy_std = torch.zeros_like(all_rewards)
    policy_rms = torch.zeros_like(all_rewards)
    statistics = BlockStatistics()
    for block in find_oracle_blocks(data):
        if block.shape[1] < 2:
            uid = data.non_tensor_batch["uid"][int(block[0, 0])]
            raise ValueError(f"The group {uid!r} has no policy rows.")
        rewards = all_rewards[block]  # [G, n + 1], with the oracle last
        raw_rewards = all_raw_rewards[block]

        gain = _compute_gain(rewards, directional_gain_gamma) if directional_gain else torch.ones_like(rewards[:, :1])
        gate = _remaining_share(raw_rewards).pow(oracle_reward_gate_beta)
        if detached_oracle:
            policy_advantages = _amplify_positives(center(rewards[:, :-1]), gain)
            best = policy_advantages.amax(1, keepdim=True).clamp(min=0)
            cap = (detached_oracle_match_best_ratio * best).clamp(min_cap, max_cap)
            oracle_advantage = torch.minimum(detached_oracle_advantage_scale * gate, cap)
        else:
            policy_advantages, oracle_advantage = _amplify_positives(center(rewards), gain).tensor_split([-1], dim=1)

        row_advantages[block] = torch.cat([policy_advantages, oracle_advantage], dim=1)
        policy_std[block] = group_std(raw_rewards[:, :-1])
        policy_rms[block] = group_rms(policy_advantages)
        # These are the rows whose sign would be the opposite if the oracle were part of the baseline.
        is_flipped = policy_advantages * center(rewards)[:, :-1] < 0
        statistics.add(gain=gain, gate=gate, oracle_advantage=oracle_advantage, is_flipped=is_flipped)

    advantages = broadcast_to_tokens(data, row_advantages)
    result = with_columns(
        data,
        advantages=advantages,
        returns=advantages.clone(),
        orarl_policy_std=policy_std,
        orarl_policy_rms=policy_rms,
    )
    return result, {
        "orarl/directional_gain_mean": statistics.reduce("gain"),
        "orarl/directional_gain_max": statistics.reduce("gain", torch.max),
        "orarl/detached_w_mean": statistics.reduce("gate"),
        "orarl/detached_a_oracle_mean": statistics.reduce("oracle_advantage"),
        "orarl/sign_flip_rate": statistics.reduce("is_flipped"),
    }


def _require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name}={value} must be finite and positive.")


def _compute_gain(rewards: Tensor, gamma: float) -> Tensor:  # [G, n + 1] -> [G, 1]
    """Return the directional gain, which grows with how much the oracle widens the spread of the group's rewards."""
    std_ratio = group_std(rewards) / (group_std(rewards[:, :-1]) + EPS)
    return std_ratio.pow(gamma).clamp(1, MAX_GAIN)


def _amplify_positives(centered: Tensor, gain: Tensor) -> Tensor:  # [G, n], [G, 1] -> [G, n]
    """Scale the rows above the mean by `gain`, and then centre again."""
    scaled = torch.where(centered > 0, gain * centered, centered)
    return scaled - scaled.mean(1, keepdim=True)


def _remaining_share(rewards: Tensor) -> Tensor:  # [G, n + 1] -> [G, 1]
    """Return the share of the oracle's reward that the policy has yet to reach."""
    oracle_reward = rewards[:, -1:]
    policy_mean = rewards[:, :-1].mean(1, keepdim=True)
    share = (oracle_reward - policy_mean) / (oracle_reward.abs() + EPS)
    return share.nan_to_num(0).clamp(0, 1)
