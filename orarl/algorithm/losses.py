"""The loss terms that need no advantages. Each returns its micro-batch's share of the update's loss."""

import math

import torch
from torch import Tensor

from orarl.algorithm.aggregation import TOKEN_MEAN, Aggregation
from orarl.algorithm.groups import leave_one_out
from orarl.algorithm.objective import LossInputs, LossOutputs, term
from orarl.runtime.grouping import group_rows

MAX_SEQUENCE_LOG_RATIO = 5
MAX_KL_LOG_RATIO = 5
# The entropy gate multiplies its coefficient by a factor between these two.
MIN_GATE_FACTOR = 0.5
MAX_GATE_FACTOR = 2.0


@term(whole_groups=False, importance_weighted=False, masked=True)
def cross_entropy_loss(inputs: LossInputs, *, aggregate: Aggregation = TOKEN_MEAN) -> LossOutputs:
    """Return the loss of supervised fine-tuning."""
    return aggregate(inputs, -inputs.log_probs), {}


@term(columns=("forced_mask",), aggregation="rows", masked=True)
def likelihood_loss(inputs: LossInputs) -> LossOutputs:
    """Return a loss whose gradient raises the mean probability of the label after the sampled reasoning.

    The gradient flows through both: by RLOO into the reasoning, and directly into the label. The reward is that
    probability, and not its logarithm. The logarithm would train the label at full weight after wrong reasoning, until
    the answer no longer follows from the reasoning.
    """
    is_label = inputs.columns["forced_mask"].bool()
    label_log_probs = inputs.row_sums(inputs.log_probs.where(is_label, 0))
    reasoning_log_probs = inputs.row_sums(inputs.log_probs.where(~is_label, 0))

    rewards = label_log_probs.detach().exp()
    advantages = torch.zeros_like(rewards)
    for rows in group_rows(inputs.group.tolist()).values():
        advantages[rows] = leave_one_out(rewards[rows])

    loss = -(advantages * reasoning_log_probs + rewards * label_log_probs).sum() / inputs.total_rows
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
    """Return the cross-entropy between each group's MaxEnt weights and the softmax of its rows' log-probs.

    `clip_coef` adds a PPO term on whole sequences, whose advantage is a row's weight minus `clip_baseline`.
    """
    reduce_rows = inputs.row_means if length_normalize_policy else inputs.row_sums
    log_probs = reduce_rows(inputs.log_probs)  # [B]
    old_log_probs = reduce_rows(inputs.old_log_probs)

    cross_entropy = log_probs.new_zeros(())
    clip_loss = log_probs.new_zeros(())
    for rows in group_rows(inputs.group.tolist()).values():
        weights = inputs.columns["maxent_weight"][rows]
        cross_entropy = cross_entropy - (weights * log_probs[rows].log_softmax(0)).sum()

        baseline = 1 / len(rows) if clip_baseline is None else clip_baseline
        advantages = weights - baseline
        log_ratio = log_probs[rows] - old_log_probs[rows]
        ratio = log_ratio.clamp(-MAX_SEQUENCE_LOG_RATIO, MAX_SEQUENCE_LOG_RATIO).exp()
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
        clip_loss = clip_loss - torch.minimum(unclipped, clipped).sum()

    metrics = {"actor/listwise_clip_loss": clip_loss / inputs.total_groups} if clip_coef else {}
    return (cross_entropy + clip_coef * clip_loss) / inputs.total_groups, metrics


def token_kl(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Return the k3 estimate of each token's KL: exp(x) - x - 1, where x is the reference's log-prob minus ours.

    x is clipped from above, so that the gradient stays finite.
    """
    log_ratio = (ref_log_probs - log_probs).clamp(max=MAX_KL_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


@term(columns=("ref_log_probs",), whole_groups=False, importance_weighted=False, masked=True)
def kl_loss(inputs: LossInputs) -> Tensor:
    """Return the weighted KL to the reference model. The weight may move at each step, so it comes with the batch."""
    kl = token_kl(inputs.log_probs, inputs.columns["ref_log_probs"])
    return inputs.meta["kl_coef"] * inputs.token_mean(kl)


@term(columns=("entropy",), whole_groups=False, importance_weighted=False, masked=True)
def entropy_bonus(inputs: LossInputs, *, vocabulary: int) -> Tensor:
    """Return minus the weighted mean token entropy, as a share of the largest possible entropy."""
    return -inputs.meta["entropy_coef"] * inputs.token_mean(inputs.columns["entropy"]) / math.log(vocabulary)


def gated_entropy_coef(
    alpha: float, kl: float, *, target: float = 0.04, gain: float = 1.0, trust: bool = False
) -> float:
    """Return the entropy coefficient `alpha`, raised while KL is below its target and lowered above it.

    In a trust zone, it is 0 above the target.
    """
    relative_kl = kl / target
    if relative_kl <= 1:
        return alpha * min(MAX_GATE_FACTOR, 1 + gain * (1 - relative_kl))
    if trust:
        return 0.0
    return alpha * max(MIN_GATE_FACTOR, 1 / (1 + gain * (relative_kl - 1)))
