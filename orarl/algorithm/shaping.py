"""Terms added to the reward before advantages are computed. `token_level_scores` keeps the raw reward."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from orarl.algorithm.groups import blocks, group_rows, row_means, row_rewards
from orarl.batch import Metrics, on_last_token, oracle_rows, with_columns

if TYPE_CHECKING:
    from verl import DataProto


def apply_kl_penalty(data: DataProto, *, coef: float) -> tuple[DataProto, Metrics]:
    """Take coef * (log pi - log pi_ref) off the reward at every loss token."""
    penalty = (data.batch["old_log_probs"] - data.batch["ref_log_probs"]).where(data.batch["response_mask"].bool(), 0)
    rewards = data.batch["token_level_rewards"] - coef * penalty
    return with_columns(data, token_level_rewards=rewards), {"reward/kl_penalty": coef * penalty.sum(1).mean().item()}


def apply_overlong_penalty(
    data: DataProto, *, token_limit: int | torch.Tensor, share: float
) -> tuple[DataProto, Metrics]:
    """Take up to 1 off the reward, rising evenly over the last `share` of the token limit, or of each row's."""
    margin = share * token_limit
    penalty = ((data.batch["attention_mask"].sum(1) - (token_limit - margin)) / margin).clamp(0, 1)
    rewards = data.batch["token_level_rewards"] - on_last_token(data, penalty)
    return with_columns(data, token_level_rewards=rewards), {"reward/overlong_penalty": penalty.mean().item()}


def apply_entropy_reward(data: DataProto, *, coef: float) -> tuple[DataProto, Metrics]:
    """Add coef * (std of the batch's rewards) * (the row's mean entropy, z-scored in its group) to policy rows."""
    policy = ~oracle_rows(data)
    sigma = row_rewards(data)[policy].std(correction=0).item() or 1.0
    entropy = row_means(data, "entropy")
    bonus = torch.zeros_like(entropy)
    for rows in blocks(group_rows(data.non_tensor_batch["uid"], policy).values()):
        deviation = entropy[rows] - entropy[rows].mean(1, keepdim=True)
        bonus[rows] = coef * sigma * deviation / entropy[rows].std(1, correction=0, keepdim=True).clamp(min=1e-6)
    rewards = data.batch["token_level_rewards"] + on_last_token(data, bonus)
    metrics = {"reward/entropy_bonus_abs": bonus[policy].abs().mean().item()}
    return with_columns(data, token_level_rewards=rewards), metrics
