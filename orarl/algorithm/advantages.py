"""The advantage estimators that need no oracle, their registry, and the filter on reward variance."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from orarl import plugins
from orarl.algorithm.groups import (
    BlockStatistics,
    broadcast_to_tokens,
    center,
    find_groups,
    group_std,
    is_flat,
    leave_one_out,
    require_finite,
    row_rewards,
    stack_into_blocks,
)
from orarl.batch import Metrics, take, with_columns
from orarl.errors import InputError, suggest

if TYPE_CHECKING:
    from verl import DataProto

WHITENING_EPS = 1e-8  # added to the variance, as in verl

# It maps a block's rewards [G, K] to its advantages [G, K], and to per-group statistics for the log.
BlockRule = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]
Strategy = Callable[..., tuple["DataProto", Metrics]]


def _add_group_advantages(data: DataProto, rule: BlockRule, group_by: str) -> tuple[DataProto, Metrics]:
    """Apply `rule` to every group, and add the columns `advantages` and `returns`."""
    if len(data) == 0:
        return data, {}
    rewards = row_rewards(data)
    row_advantages = torch.zeros_like(rewards)
    statistics = BlockStatistics()
    for block in stack_into_blocks(find_groups(data, group_by)):
        block_advantages, block_statistics = rule(rewards[block])
        row_advantages[block] = block_advantages
        statistics.add(**block_statistics)
    require_finite(row_advantages, "advantage")

    advantages = broadcast_to_tokens(data, row_advantages)
    result = with_columns(data, advantages=advantages, returns=advantages.clone())
    return result, statistics.summarize("group_advantages")


def _reward_statistics(rewards: Tensor) -> dict[str, Tensor]:
    return {"reward_mean": rewards.mean(1), "reward_std": group_std(rewards)}


def compute_grpo_advantages(
    data: DataProto, *, epsilon: float = 1e-6, scale_rewards: bool = True, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """Add the advantages (r - mean) / (std + epsilon), or r - mean without `scale_rewards`. A flat group gets 0."""
    if not epsilon > 0:
        raise ValueError(f"epsilon={epsilon} must be positive.")

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        advantages = center(rewards)
        if scale_rewards:
            advantages = advantages / (group_std(rewards) + epsilon)
        return advantages, _reward_statistics(rewards)

    return _add_group_advantages(data, rule, group_by)


def compute_opmd_advantages(
    data: DataProto, *, baseline: str = "mean", tau: float = 1.0, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """Add the advantages r - baseline, which is the group's `mean`, or `logavgexp`: tau * log mean exp(r / tau)."""
    if baseline not in ("mean", "logavgexp"):
        raise ValueError(f"baseline={baseline!r} is not one of mean, logavgexp.")
    if not tau > 0:
        raise ValueError(f"tau={tau} must be positive.")

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if baseline == "logavgexp" and math.isfinite(tau):
            baselines = _log_avg_exp(rewards, tau)
        else:
            baselines = rewards.mean(1, keepdim=True)  # which is also the limit of logavgexp as tau grows
        advantages = (rewards - baselines).masked_fill(is_flat(rewards), 0)
        return advantages, {"group_baseline": baselines}

    return _add_group_advantages(data, rule, group_by)


def _log_avg_exp(rewards: Tensor, tau: float) -> Tensor:  # [G, K] -> [G, 1]
    # Subtracting the maximum keeps a tiny tau from overflowing, and expm1 and log1p keep a huge one precise.
    best = rewards.amax(1, keepdim=True)
    return best + tau * ((rewards - best) / tau).expm1().mean(1, keepdim=True).log1p()


def compute_rloo_advantages(data: DataProto, *, group_by: str = "task") -> tuple[DataProto, Metrics]:
    """Add the advantages r - the mean of the group's other rewards."""

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return leave_one_out(center(rewards)), _reward_statistics(rewards)

    return _add_group_advantages(data, rule, group_by)


def compute_reinforce_pp_advantages(data: DataProto) -> tuple[DataProto, Metrics]:
    """Add as advantages each token's reward-to-go, whitened over the batch's loss tokens. This needs no groups."""
    if len(data) == 0:
        return data, {}
    mask = data.batch["response_mask"].bool()
    rewards_to_go = data.batch["token_level_rewards"].double().flip(1).cumsum(1).flip(1)
    returns = rewards_to_go.where(mask, 0)
    require_finite(returns, "reward")

    advantages = torch.zeros_like(returns)
    if mask.any():
        token_returns = returns[mask][None]  # [1, tokens]: the whole batch as one group
        variance = group_std(token_returns).square()
        advantages[mask] = (center(token_returns) / (variance + WHITENING_EPS).sqrt())[0]
    return with_columns(data, advantages=advantages.float(), returns=returns.float()), {}


STRATEGIES: dict[str, Strategy] = {
    "grpo": compute_grpo_advantages,
    "opmd": compute_opmd_advantages,
    "rloo": compute_rloo_advantages,
    "reinforce_pp": compute_reinforce_pp_advantages,
}


def get_strategy(name: str) -> Strategy:
    """Return a built-in estimator, or one made from the import path of `f(rewards [K], **arguments) -> [K]`."""
    if name in STRATEGIES:
        return STRATEGIES[name]
    if not plugins.is_import_path(name):
        raise InputError(
            f"algorithm.estimator={name} is unknown. Use orarl, {', '.join(STRATEGIES)} or file.py:function."
            + suggest(name, STRATEGIES)
        )
    function = plugins.load(name, "algorithm.estimator")

    def estimator(data: DataProto, *, group_by: str = "task", **arguments: Any) -> tuple[DataProto, Metrics]:
        def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            by_group = []
            for group_rewards in rewards.clone():  # the user's function may change its argument
                advantages = torch.as_tensor(function(group_rewards, **arguments), dtype=torch.float64)
                if advantages.shape != rewards[0].shape:
                    raise InputError(f"algorithm.estimator={name} must return one advantage per reward.")
                by_group.append(advantages)
            return torch.stack(by_group).masked_fill(is_flat(rewards), 0), _reward_statistics(rewards)

        return _add_group_advantages(data, rule, group_by)

    return estimator


def filter_by_reward_variance(
    data: DataProto, *, variance_threshold: float = 0.0, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """Drop the groups whose population variance, oracle included, is at most the threshold. Flat groups always go."""
    if len(data) == 0:
        return data, {}
    start_time = time.perf_counter()
    rewards = row_rewards(data)
    groups = find_groups(data, group_by)

    keep = np.zeros(len(data), dtype=bool)
    groups_kept = 0
    for block in stack_into_blocks(groups):
        variance = center(rewards[block]).square().mean(1)
        is_kept = variance > max(variance_threshold, 0)
        keep[block[is_kept].numpy()] = True
        groups_kept += int(is_kept.sum())
    return take(data, keep), {
        "filter/groups_kept": groups_kept,
        "filter/groups_dropped": len(groups) - groups_kept,
        "add_strategy_time": time.perf_counter() - start_time,
    }
