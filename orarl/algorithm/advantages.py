"""Advantage estimators that treat every row alike, their registry, and the reward-variance filter."""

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
    Tally,
    blocks,
    centered,
    groups_by,
    is_flat,
    leave_one_out,
    require_finite,
    row_rewards,
    spread,
    std,
)
from orarl.batch import Metrics, take, with_columns
from orarl.errors import InputError, suggest

if TYPE_CHECKING:
    from verl import DataProto

# Rewards [G, K] to advantages [G, K], with per-group statistics to log.
BlockRule = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]
Strategy = Callable[..., tuple["DataProto", Metrics]]


def estimate(data: DataProto, rule: BlockRule, group_by: str) -> tuple[DataProto, Metrics]:
    """Apply `rule` to every group and add `advantages` and `returns`."""
    if len(data) == 0:
        return data, {}
    rewards = row_rewards(data)
    values, tally = torch.zeros_like(rewards), Tally()
    for rows in blocks(groups_by(data, group_by)):
        values[rows], statistics = rule(rewards[rows])
        tally.add(**statistics)
    require_finite(values, "advantage")
    advantages = spread(data, values)
    return with_columns(data, advantages=advantages, returns=advantages.clone()), tally.summary("group_advantages")


def compute_grpo_advantages(
    data: DataProto, *, epsilon: float = 1e-6, scale_rewards: bool = True, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """A = (r - mean) / (std + epsilon), or r - mean without `scale_rewards`. A flat group gets exactly 0."""
    if not epsilon > 0:
        raise ValueError(f"epsilon={epsilon} must be positive")

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        divisor = std(rewards) + epsilon if scale_rewards else 1
        return centered(rewards) / divisor, {"reward_mean": rewards.mean(1), "reward_std": std(rewards)}

    return estimate(data, rule, group_by)


def compute_opmd_advantages(
    data: DataProto, *, baseline: str = "mean", tau: float = 1.0, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """A = r - baseline, where the baseline is the group's `mean`, or `logavgexp`: tau * log mean exp(r / tau)."""
    if baseline not in ("mean", "logavgexp"):
        raise ValueError(f"baseline={baseline!r} is not one of mean, logavgexp")
    if not tau > 0:
        raise ValueError(f"tau={tau} must be positive")

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        level = rewards.mean(1, keepdim=True)
        if baseline == "logavgexp" and math.isfinite(tau):
            best = rewards.amax(1, keepdim=True)
            level = best + tau * ((rewards - best) / tau).expm1().mean(1, keepdim=True).log1p()
        return (rewards - level).masked_fill(is_flat(rewards), 0), {"group_baseline": level}

    return estimate(data, rule, group_by)


def compute_rloo_advantages(data: DataProto, *, group_by: str = "task") -> tuple[DataProto, Metrics]:
    """A = r - the mean of the group's other rewards."""

    def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return leave_one_out(centered(rewards)), {"reward_mean": rewards.mean(1), "reward_std": std(rewards)}

    return estimate(data, rule, group_by)


def compute_reinforce_pp_advantages(data: DataProto) -> tuple[DataProto, Metrics]:
    """Each token's reward from there to the row's end, whitened over the batch's loss tokens. It needs no groups."""
    if len(data) == 0:
        return data, {}
    mask = data.batch["response_mask"].bool()
    returns = data.batch["token_level_rewards"].double().flip(1).cumsum(1).flip(1).where(mask, 0)
    require_finite(returns, "reward")
    advantages = torch.zeros_like(returns)
    if mask.any():
        advantages[mask] = (centered(tokens := returns[mask][None]) / (std(tokens).square() + 1e-8).sqrt())[0]
    return with_columns(data, advantages=advantages.float(), returns=returns.float()), {}


def filter_by_reward_variance(
    data: DataProto, *, variance_threshold: float = 0.0, group_by: str = "task"
) -> tuple[DataProto, Metrics]:
    """Drop the groups whose population variance, oracle included, is at most the threshold. Flat groups always go."""
    if len(data) == 0:
        return data, {}
    start = time.perf_counter()
    rewards, groups = row_rewards(data), groups_by(data, group_by)
    keep, kept = np.zeros(len(data), dtype=bool), 0
    for rows in blocks(groups):
        varied = centered(rewards[rows]).square().mean(1) > max(variance_threshold, 0)
        keep[rows[varied].numpy()] = True
        kept += int(varied.sum())
    return take(data, keep), {
        "filter/groups_kept": kept,
        "filter/groups_dropped": len(groups) - kept,
        "add_strategy_time": time.perf_counter() - start,
    }


STRATEGIES: dict[str, Strategy] = {
    "grpo": compute_grpo_advantages,
    "opmd": compute_opmd_advantages,
    "rloo": compute_rloo_advantages,
    "reinforce_pp": compute_reinforce_pp_advantages,
}


def get_strategy(name: str) -> Strategy:
    """A registered strategy, or one made from a user's per-group rule `f(rewards [K], **arguments) -> [K]`."""
    if name in STRATEGIES:
        return STRATEGIES[name]
    if not plugins.is_reference(name):
        raise InputError(
            f"algorithm.estimator={name} is unknown. Use orarl, {', '.join(STRATEGIES)} or file.py:function."
            + suggest(name, STRATEGIES)
        )
    function = plugins.load(name, "algorithm.estimator")

    def strategy(data: DataProto, *, group_by: str = "task", **arguments: Any) -> tuple[DataProto, Metrics]:
        def rule(rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            values = [torch.as_tensor(function(group, **arguments), dtype=torch.float64) for group in rewards.clone()]
            if any(value.shape != rewards[0].shape for value in values):
                raise InputError(f"algorithm.estimator={name} must return one advantage per reward")
            advantages = torch.stack(values).masked_fill(is_flat(rewards), 0)
            return advantages, {"reward_mean": rewards.mean(1), "reward_std": std(rewards)}

        return estimate(data, rule, group_by)

    return strategy
