"""The policy-gradient losses. All raise the tokens of positive advantage, and differ in how they limit the step."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from orarl.algorithm.aggregation import TOKEN_MEAN, Aggregation
from orarl.algorithm.importance import probability_ratio
from orarl.algorithm.objective import LossInputs, LossOutputs, term

MAX_TEACHER_ADVANTAGE = 10.0

policy_loss = term(columns=("advantages",), whole_groups=False, skips_zero_advantage=True, masked=True)


def _clip_metrics(inputs: LossInputs, ratio: Tensor, is_clipped: Tensor) -> dict[str, Tensor]:
    return {"actor/clip_fraction": inputs.token_mean(is_clipped.float()), "actor/ratio": inputs.token_mean(ratio)}


def _clipped_surrogate(advantages: Tensor, ratio: Tensor, clip_low: float, clip_high: float) -> tuple[Tensor, Tensor]:
    """Return PPO's loss for each token, and whether the clip applied to it."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


@policy_loss
def ppo_loss(
    inputs: LossInputs,
    *,
    aggregate: Aggregation = TOKEN_MEAN,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
) -> LossOutputs:
    """Return the dual-clip PPO loss, in which a ratio also counts as at most `dual_clip` for a negative advantage."""
    advantages = inputs.advantages
    ratio = probability_ratio(inputs.log_probs - inputs.old_log_probs)
    losses, is_clipped = _clipped_surrogate(advantages, ratio, clip_low, clip_high)
    losses = torch.where(advantages < 0, torch.minimum(losses, -dual_clip * advantages), losses)
    return aggregate(inputs, losses), _clip_metrics(inputs, ratio, is_clipped)


@policy_loss
def gspo_loss(inputs: LossInputs, *, aggregate: Aggregation, clip_low: float, clip_high: float) -> LossOutputs:
    """Return GSPO's loss, which clips a whole row by the geometric mean of its tokens' ratios."""
    detached = inputs.log_probs.detach()
    row_log_ratio = inputs.row_means(detached - inputs.old_log_probs)
    # Each token gets its row's ratio as its value, and keeps its own gradient.
    ratio = probability_ratio(row_log_ratio[:, None] + (inputs.log_probs - detached))
    losses, is_clipped = _clipped_surrogate(inputs.advantages, ratio, clip_low, clip_high)
    return aggregate(inputs, losses), _clip_metrics(inputs, ratio, is_clipped)


@policy_loss
def cispo_loss(inputs: LossInputs, *, aggregate: Aggregation, cap: float) -> LossOutputs:
    """Return CISPO's loss, which caps a token's importance weight where PPO would drop its gradient."""
    ratio = probability_ratio(inputs.log_probs.detach() - inputs.old_log_probs)
    losses = -ratio.clamp(max=cap) * inputs.advantages * inputs.log_probs
    return aggregate(inputs, losses), _clip_metrics(inputs, ratio, ratio > cap)


@policy_loss
def luffy_loss(inputs: LossInputs, *, aggregate: Aggregation, gamma: float) -> Tensor:
    """Return LUFFY's loss, which is unclipped.

    An oracle's token of probability p has p / (p + gamma) in place of its ratio, which favours the unlikely ones.
    """
    probs = inputs.log_probs.exp()
    ratio = probability_ratio(inputs.log_probs - inputs.old_log_probs)
    weights = torch.where(inputs.is_oracle[:, None], probs / (probs + gamma), ratio)
    return aggregate(inputs, -inputs.advantages * weights)


@term(columns=("teacher_log_probs", "teacher_mask"), whole_groups=False, masked=True)
def distillation_loss(inputs: LossInputs, *, coef: float, **ppo_settings: Any) -> LossOutputs:
    """Return the loss of on-policy distillation: PPO, with the teacher's log-prob minus the student's as advantage."""
    log_ratio = inputs.columns["teacher_log_probs"] - inputs.old_log_probs
    advantages = log_ratio.clamp(-MAX_TEACHER_ADVANTAGE, MAX_TEACHER_ADVANTAGE)
    advantages = advantages.where(inputs.columns["teacher_mask"].bool(), 0)
    loss, _ = ppo_loss(replace(inputs, advantages=coef * advantages), **ppo_settings)
    return loss, {"teacher/kl": -advantages.sum() / max(1, inputs.meta["total_teacher_tokens"])}
