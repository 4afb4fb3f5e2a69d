"""Reward shaping: terms that are added to the reward before advantages. `token_level_scores` keeps the raw reward."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from orarl.algorithm.groups import EPS, row_means, row_rewards, stack_into_blocks
from orarl.batch import Metrics, on_last_token, oracle_rows, with_columns
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto


def apply_kl_penalty(data: DataProto, *, coef: float) -> tuple[DataProto, Metrics]:
    """Subtract coef * (log pi - log pi_ref) from the reward at every loss token."""
    log_ratio = data.batch["old_log_probs"] - data.batch["ref_log_probs"]
    kl = log_ratio.where(data.batch["response_mask"].bool(), 0)
    rewards = data.batch["token_level_rewards"] - coef * kl
    return with_columns(data, token_level_rewards=rewards), {"reward/kl_penalty": coef * kl.sum(1).mean().item()}


def apply_overlong_penalty(
    data: DataProto, *, token_limit: int | torch.Tensor, share: float
) -> tuple[DataProto, Metrics]:
    """Subtract DAPO's soft length penalty, which rises from 0 to 1 over the last `share` of the token limit.

    The limit is one number, or one for each row.
    """
    ramp_tokens = share * token_limit
    ramp_start = token_limit - ramp_tokens
    lengths = data.batch["attention_mask"].sum(1)
    penalty = ((lengths - ramp_start) / ramp_tokens).clamp(0, 1)
    rewards = data.batch["token_level_rewards"] - on_last_token(data, penalty)
    return with_columns(data, token_level_rewards=rewards), {"reward/overlong_penalty": penalty.mean().item()}


def apply_entropy_reward(data: DataProto, *, coef: float) -> tuple[DataProto, Metrics]:
    """Add to each policy row coef * (the std of the batch's rewards) * (its mean entropy, z-scored in its group)."""
    is_policy = ~oracle_rows(data)
    reward_std = row_rewards(data)[is_policy].std(correction=0).item()
    if reward_std == 0:
        reward_std = 1.0

    row_entropy = row_means(data, "entropy")
    bonus = torch.zeros_like(row_entropy)
    for block in stack_into_blocks(group_rows(data.non_tensor_batch["uid"], is_policy).values()):
        entropy = row_entropy[block]  # [G, K]
        deviation = entropy - entropy.mean(1, keepdim=True)
        entropy_std = entropy.std(1, correction=0, keepdim=True).clamp(min=EPS)
        bonus[block] = coef * reward_std * deviation / entropy_std

    rewards = data.batch["token_level_rewards"] + on_last_token(data, bonus)
    metrics = {"reward/entropy_bonus_abs": bonus[is_policy].abs().mean().item()}
    return with_columns(data, token_level_rewards=rewards), metrics
