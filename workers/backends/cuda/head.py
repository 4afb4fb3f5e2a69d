"""The head and its softmax as one operation, which keeps no logits and adds up the weight's gradient in place.

verl's and Liger's fused heads cannot ban ids, which every Qwen model needs, nor give the mass of a nucleus.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orarl.workers.model.head import BANNED, Distribution, Entropy, Head, Scores, capped

CHUNKS, LEAST_ROWS = 8, 256  # so a chunk's logits take about the room of one layer's activations


def chunk_rows(rows: int) -> int:
    return max(LEAST_ROWS, -(-rows // CHUNKS))


def score_tokens(
    output: Head,
    hidden: Tensor,
    targets: Tensor,
    distribution: Distribution,
    entropy: Entropy,
    fused: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Scores:
    """`fused` may compile a function of tensors."""
    chosen, cut, spread = _Head.apply(output.layer.weight, hidden, targets, distribution, output.softcap, fused)
    if entropy is Entropy.SAMPLE:
        spread = -chosen
    return Scores(chosen, cut.detach(), spread if entropy is Entropy.TRAINED else spread.detach())


def _sweep(
    logits: Tensor, softcap: float | None, scale: Tensor, offsets: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's log-sum-exp, its target's log-prob, and its entropy."""
    scaled = (capped(logits, softcap) * scale).add_(offsets)
    total = scaled.logsumexp(-1, keepdim=True)
    log_probs = scaled.sub_(total)
    return total[:, 0], log_probs.gather(-1, targets[:, None])[:, 0], -log_probs.exp().mul_(log_probs).sum(-1)


def _gradient(
    logits: Tensor, softcap: float | None, scale: Tensor, offsets: Tensor, targets: Tensor, *by_row: Tensor
) -> Tensor:
    total, entropy, to_chosen, to_entropy = (values[:, None] for values in by_row)
    logits = capped(logits, softcap)
    log_probs = (logits * scale).add_(offsets).sub_(total)
    to_scaled = log_probs.exp().mul_(log_probs.add_(entropy).mul_(-to_entropy).sub_(to_chosen))
    del log_probs
    is_target = torch.arange(len(offsets), device=logits.device) == targets[:, None]
    to_logits = to_scaled.addcmul_(is_target, to_chosen).mul_(scale)
    if softcap is not None:
        to_logits.mul_(1 - (logits / softcap).square())  # the derivative of tanh
    return to_logits.to(logits.dtype)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        hidden: Tensor,
        targets: Tensor,
        distribution: Distribution,
        softcap: float | None,
        fused: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        scale = torch.full((1,), 1 / distribution.temperature, device=weight.device)  # float32, and so the products
        offsets = torch.zeros(len(weight)).index_fill_(0, torch.tensor(distribution.banned).long(), BANNED)
        offsets, sweep, size = offsets.to(weight.device), fused(_sweep), chunk_rows(len(hidden))

        def scores(hidden: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
            logits = hidden @ weight.T
            total, chosen, entropy = sweep(logits, softcap, scale, offsets, targets)
            if not distribution.cuts:
                return total, chosen, chosen, entropy
            mass = distribution.nucleus_mass(distribution.log_softmax(capped(logits, softcap)))
            return total, chosen, chosen - mass.log(), entropy

        parts = map(scores, hidden.split(size), targets.split(size))
        total, chosen, cut, entropy = (torch.cat(values) for values in zip(*parts, strict=True))
        ctx.save_for_backward(weight, scale, offsets, hidden, targets, total, entropy)
        ctx.gradient = fused(_gradient)
        ctx.softcap = softcap
        return chosen, cut, entropy

    @staticmethod
    def backward(ctx: Any, to_chosen: Tensor, _: Tensor, to_entropy: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale, offsets, *by_row = ctx.saved_tensors
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[0] else None

        def to_hidden(hidden: Tensor, *rest: Tensor) -> Tensor:
            to_logits = ctx.gradient(hidden @ weight.T, ctx.softcap, scale, offsets, *rest)
            if to_weight is not None:
                to_weight.addmm_(to_logits.T, hidden)
            return to_logits @ weight

        chunks = (values.split(chunk_rows(len(values))) for values in (*by_row, to_chosen, to_entropy))
        return to_weight, torch.cat(list(map(to_hidden, *chunks))), None, None, None, None
