"""Losses that need no advantages. Each returns its micro-batch's share of the update, so the split changes nothing."""

import math

import torch
from torch import Tensor

from orarl.algorithm.aggregation import TOKEN_MEAN, Aggregation
from orarl.algorithm.groups import group_rows, leave_one_out
from orarl.algorithm.objective import LossInputs, LossOutputs, term


@term(whole_groups=False, importance_weighted=False, masked=True)
def cross_entropy_loss(inputs: LossInputs, *, aggregate: Aggregation = TOKEN_MEAN) -> LossOutputs:
    return aggregate(inputs, -inputs.log_probs), {}


@term(columns=("forced_mask",), aggregation="rows", masked=True)
def likelihood_loss(inputs: LossInputs) -> LossOutputs:
    """Its gradient raises the mean probability of the label after the sampled reasoning, through both of them.

    The reward is that probability, and not its logarithm, which would train the label at full weight after wrong
    reasoning, until the answer no longer follows from it.
    """
    forced = inputs.columns["forced_mask"].bool()
    label, reasoning = (inputs.row_sums(inputs.log_probs.where(mask, 0)) for mask in (forced, ~forced))
    rewards = label.detach().exp()
    advantages = torch.zeros_like(rewards)
    for rows in group_rows(inputs.group.tolist()).values():
        advantages[rows] = leave_one_out(rewards[rows])
    loss = -(advantages * reasoning + rewards * label).sum() / inputs.total_rows
    return loss, {"likelihood/label_probability": rewards.sum() / inputs.total_rows}


@term(columns=("maxent_weight",), aggregation="groups", importance_weighted=False, masked=True)
def listwise_loss(
    inputs: LossInputs,
    *,
    length_normalize_policy: bool = False,
    clip_coef: float = 0.0,
    clip_baseline: float | None = None,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> LossOutputs:
    """Cross-entropy between each group's MaxEnt weights and the softmax of its rows' sequence log-probs."""
    divisor = inputs.response_mask.sum(1).clamp(min=1) if length_normalize_policy else 1
    new, old = (inputs.row_sums(values) / divisor for values in (inputs.log_probs, inputs.old_log_probs))
    loss, clip = new.new_zeros(()), new.new_zeros(())
    for rows in group_rows(inputs.group.tolist()).values():
        weights = inputs.columns["maxent_weight"][rows]
        loss = loss - (weights * new[rows].log_softmax(0)).sum()
        excess = weights - (1 / len(rows) if clip_baseline is None else clip_baseline)
        ratio = (new[rows] - old[rows]).clamp(-5, 5).exp()
        clip = clip - torch.minimum(ratio * excess, ratio.clamp(1 - clip_low, 1 + clip_high) * excess).sum()
    metrics = {"actor/listwise_clip_loss": clip / inputs.total_groups} if clip_coef else {}
    return (loss + clip_coef * clip) / inputs.total_groups, metrics


def token_kl(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """The non-negative KL estimate exp(x) - x - 1, with x clipped from above so that its gradient stays finite."""
    x = (ref_log_probs - log_probs).clamp(max=5)
    return x.expm1() - x


@term(columns=("ref_log_probs",), whole_groups=False, importance_weighted=False, masked=True)
def kl_loss(inputs: LossInputs) -> Tensor:
    """Its coefficient may move from step to step, so it comes with the batch."""
    return inputs.meta["kl_coef"] * inputs.token_mean(token_kl(inputs.log_probs, inputs.columns["ref_log_probs"]))


@term(columns=("entropy",), whole_groups=False, importance_weighted=False, masked=True)
def entropy_bonus(inputs: LossInputs, *, vocabulary: int) -> Tensor:
    return -inputs.meta["entropy_coef"] * inputs.token_mean(inputs.columns["entropy"]) / math.log(vocabulary)


def gated_entropy_coef(
    alpha: float, kl: float, *, target: float = 0.04, gain: float = 1.0, trust: bool = False
) -> float:
    """More entropy bonus while KL is below its target and less above it, or none there in a trust zone."""
    x = kl / target
    if x <= 1:
        return alpha * min(2.0, 1 + gain * (1 - x))
    return 0.0 if trust else alpha * max(0.5, 1 / (1 + gain * (x - 1)))
