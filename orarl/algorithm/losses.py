"""Losses. Each returns its micro-batch's share of the whole update, so the split changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orarl import plugins
from orarl.algorithm.groups import group_rows
from orarl.config.schema import Config
from orarl.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
class LossInputs:
    """One micro-batch of whole groups. The totals count the whole update, over all micro-batches and ranks."""

    log_probs: Tensor  # [B, R], with gradient
    old_log_probs: Tensor  # [B, R]
    advantages: Tensor  # [B, R]
    response_mask: Tensor  # [B, R] bool
    is_oracle: Tensor  # [B] bool
    group: Tensor  # [B], equal for the rows of one group
    columns: Mapping[str, Tensor]  # every tensor column of the batch
    total_tokens: int
    total_rows: int
    total_groups: int

    def token_mean(self, values: Tensor) -> Tensor:  # [B, R] -> []
        """This micro-batch's share of the mean of `values` over all loss tokens of the update."""
        return values.where(self.response_mask, 0).sum() / max(1, self.total_tokens)


# A loss may also return metrics; like the loss itself, they are summed over micro-batches and ranks.
LossOutputs = tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[LossInputs], Tensor | LossOutputs]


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


def dr_grpo_loss(inputs: LossInputs, *, max_new_tokens: int, **clipping: float) -> LossOutputs:
    """The PPO loss with a divisor that lengths do not change: rows times the token limit."""
    loss, metrics = ppo_loss(inputs, **clipping)
    return loss * inputs.total_tokens / (inputs.total_rows * max_new_tokens), metrics


def cross_entropy_loss(inputs: LossInputs) -> LossOutputs:
    return inputs.token_mean(-inputs.log_probs), {}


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


def gated_entropy_coef(
    alpha: float, kl: float, *, target: float = 0.04, gain: float = 1.0, trust: bool = False
) -> float:
    """More entropy bonus while KL is below its target and less above it, or none there in a trust zone."""
    x = kl / target
    if x <= 1:
        return alpha * min(2.0, 1 + gain * (1 - x))
    return 0.0 if trust else alpha * max(0.5, 1 / (1 + gain * (x - 1)))


def build_loss(config: Config) -> Loss:
    """The loss that `algorithm.loss` names, with its settings bound."""
    algorithm = config.algorithm
    if plugins.is_reference(algorithm.loss):
        function = plugins.load(algorithm.loss, "algorithm.loss")
        plugins.check_call(function, algorithm.loss_args, "algorithm.loss_args")
        return partial(function, **algorithm.loss_args)
    clip: dict[str, Any] = {"clip_low": algorithm.clip_low, "clip_high": algorithm.clip_high}
    losses: dict[str, Loss] = {
        "ppo": partial(ppo_loss, dual_clip=algorithm.dual_clip, **clip),
        "dr_grpo": partial(dr_grpo_loss, max_new_tokens=config.max_new_tokens, dual_clip=algorithm.dual_clip, **clip),
        "cross_entropy": cross_entropy_loss,
        "listwise": partial(
            listwise_loss,
            length_normalize_policy=algorithm.length_normalize_policy,
            clip_coef=algorithm.listwise_clip_coef if algorithm.listwise_clip else 0.0,
            clip_baseline=algorithm.listwise_clip_baseline,
            **clip,
        ),
    }
    if algorithm.loss not in losses:
        raise InputError(
            f"algorithm.loss={algorithm.loss} is unknown. Use {', '.join(losses)} or file.py:function."
            + suggest(algorithm.loss, losses)
        )
    return losses[algorithm.loss]


ROW_WISE_LOSSES = ("ppo", "dr_grpo", "cross_entropy")  # these alone let a group that is over budget be split
