"""Losses. Each returns its micro-batch's share of the whole update, so the split changes nothing."""

import math
from typing import Any

import torch
from torch import Tensor

from orarl import components
from orarl.algorithm.groups import group_rows
from orarl.algorithm.objective import LossInputs, Term, term
from orarl.algorithm.settings import AlgorithmConfig
from orarl.errors import InputError, suggest

# A loss may also return metrics; like the loss itself, they are summed over micro-batches and ranks.
LossOutputs = tuple[Tensor, dict[str, Tensor]]


@term(columns=("advantages",), whole_groups=False, skips_zero_advantage=True)
def ppo_loss(
    inputs: LossInputs, *, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float = 3.0
) -> LossOutputs:
    """The dual-clipped PPO loss, as a mean over tokens."""
    advantages = inputs.advantages
    ratio = (inputs.log_probs - inputs.old_log_probs).clamp(-20, 20).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    losses = torch.maximum(free, clipped)
    losses = torch.where(advantages < 0, torch.minimum(losses, -dual_clip * advantages), losses)
    metrics = {"actor/clip_fraction": (clipped > free).float(), "actor/ratio": ratio}
    return inputs.token_mean(losses), {name: inputs.token_mean(value) for name, value in metrics.items()}


@term(columns=("advantages",), whole_groups=False, skips_zero_advantage=True, aggregation="rows")
def dr_grpo_loss(inputs: LossInputs, *, max_new_tokens: int, **clipping: float) -> LossOutputs:
    """The PPO loss with a divisor that lengths do not change: rows times the token limit."""
    loss, metrics = ppo_loss(inputs, **clipping)
    return loss * inputs.total_tokens / (inputs.total_rows * max_new_tokens), metrics


@term(whole_groups=False, importance_weighted=False)
def cross_entropy_loss(inputs: LossInputs) -> LossOutputs:
    return inputs.token_mean(-inputs.log_probs), {}


@term(columns=("maxent_weight",), aggregation="groups", importance_weighted=False)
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
    mask = inputs.response_mask
    divisor = mask.sum(1).clamp(min=1) if length_normalize_policy else 1
    new, old = (values.where(mask, 0).sum(1) / divisor for values in (inputs.log_probs, inputs.old_log_probs))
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
    """The non-negative KL estimate exp(x) - x - 1, with x clipped so that its gradient stays finite."""
    x = (ref_log_probs - log_probs).clamp(-5, 5)
    return x.expm1() - x


@term(columns=("ref_log_probs",), whole_groups=False, importance_weighted=False)
def kl_loss(inputs: LossInputs) -> Tensor:
    """Its coefficient may move from step to step, so it comes with the batch."""
    return inputs.meta["kl_coef"] * inputs.token_mean(token_kl(inputs.log_probs, inputs.columns["ref_log_probs"]))


@term(columns=("entropy",), whole_groups=False, importance_weighted=False)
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


def built_in(function: Any, **arguments: Any) -> Term:
    return Term(f"{__name__}:{function.__name__}", "algorithm.loss", arguments)


def chosen_terms(settings: AlgorithmConfig, max_new_tokens: int) -> list[Term]:
    """The loss that `algorithm.loss` names, and then the terms of `algorithm.terms`."""
    clip = {"clip_low": settings.clip_low, "clip_high": settings.clip_high}
    losses = {
        "ppo": built_in(ppo_loss, dual_clip=settings.dual_clip, **clip),
        "dr_grpo": built_in(dr_grpo_loss, max_new_tokens=max_new_tokens, dual_clip=settings.dual_clip, **clip),
        "cross_entropy": built_in(cross_entropy_loss),
        "listwise": built_in(
            listwise_loss,
            length_normalize_policy=settings.length_normalize_policy,
            clip_coef=settings.listwise_clip_coef if settings.listwise_clip else 0.0,
            clip_baseline=settings.listwise_clip_baseline,
            **clip,
        ),
    }
    if settings.loss not in losses and not components.is_reference(settings.loss):
        raise InputError(
            f"algorithm.loss={settings.loss} is unknown. Use {', '.join(losses)} or file.py:function."
            + suggest(settings.loss, losses)
        )
    loss = losses.get(settings.loss) or Term(settings.loss, "algorithm.loss", settings.loss_args)
    components.check_call(loss.function, dict(loss.arguments), "algorithm.loss_args")
    terms = [loss]
    for reference in settings.terms:
        name = components.short_name(reference)
        terms.append(Term(reference, "algorithm.terms", settings.term_args.get(name, {})))
        components.check_call(terms[-1].function, dict(terms[-1].arguments), f"algorithm.term_args.{name}")
    return terms
