"""Policy gradients: losses that raise the tokens of positive advantage, and differ in how they limit the step."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from orarl.algorithm.aggregation import TOKEN_MEAN, Aggregation
from orarl.algorithm.objective import LossInputs, LossOutputs, term

policy_loss = term(columns=("advantages",), whole_groups=False, skips_zero_advantage=True, masked=True)
TEACHER_CLIP = 10.0


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def _metrics(inputs: LossInputs, ratio: Tensor, clipped: Tensor) -> dict[str, Tensor]:
    return {"actor/clip_fraction": inputs.token_mean(clipped.float()), "actor/ratio": inputs.token_mean(ratio)}


@policy_loss
def ppo_loss(
    inputs: LossInputs,
    *,
    aggregate: Aggregation = TOKEN_MEAN,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
) -> LossOutputs:
    """The dual-clipped PPO loss."""
    advantages, ratio = inputs.advantages, _ratio(inputs.log_probs - inputs.old_log_probs)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    losses = torch.maximum(free, clipped)
    losses = torch.where(advantages < 0, torch.minimum(losses, -dual_clip * advantages), losses)
    return aggregate(inputs, losses), _metrics(inputs, ratio, clipped > free)


@policy_loss
def gspo_loss(inputs: LossInputs, *, aggregate: Aggregation, clip_low: float, clip_high: float) -> LossOutputs:
    """Clips a whole row, by the geometric mean of its tokens' ratios."""
    fixed = inputs.log_probs.detach()
    of_row = inputs.row_sums(fixed - inputs.old_log_probs) / inputs.response_mask.sum(1).clamp(min=1)
    ratio = _ratio(of_row[:, None] + (inputs.log_probs - fixed))
    free, clipped = -inputs.advantages * ratio, -inputs.advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    return aggregate(inputs, torch.maximum(free, clipped)), _metrics(inputs, ratio, clipped > free)


@policy_loss
def cispo_loss(inputs: LossInputs, *, aggregate: Aggregation, cap: float) -> LossOutputs:
    """Caps a token's weight, where PPO would drop its gradient."""
    ratio = _ratio(inputs.log_probs.detach() - inputs.old_log_probs)
    losses = -ratio.clamp(max=cap) * inputs.advantages * inputs.log_probs
    return aggregate(inputs, losses), _metrics(inputs, ratio, ratio > cap)


@policy_loss
def luffy_loss(inputs: LossInputs, *, aggregate: Aggregation, gamma: float) -> Tensor:
    """Unclipped for samples. An oracle's token of probability p counts as p / (p + gamma), which favours rare ones."""
    p, ratio = inputs.log_probs.exp(), _ratio(inputs.log_probs - inputs.old_log_probs)
    return aggregate(inputs, -inputs.advantages * torch.where(inputs.is_oracle[:, None], p / (p + gamma), ratio))


@term(columns=("teacher_log_probs", "teacher_mask"), whole_groups=False, masked=True)
def distillation_loss(inputs: LossInputs, *, coef: float, **ppo: Any) -> LossOutputs:
    """PPO, where a token's advantage is how much likelier the teacher finds it than the student did."""
    gaps = (inputs.columns["teacher_log_probs"] - inputs.old_log_probs).clamp(-TEACHER_CLIP, TEACHER_CLIP)
    advantages = gaps.where(inputs.columns["teacher_mask"].bool(), 0)
    loss, _ = ppo_loss(replace(inputs, advantages=coef * advantages), **ppo)
    return loss, {"teacher/kl": -advantages.sum() / max(1, inputs.meta["total_teacher_tokens"])}
