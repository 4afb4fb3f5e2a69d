"""The LM head and its softmax as one operation, which saves no logits and sums its weight's gradient in place.

verl's and Liger's fused heads cannot ban ids, which every Qwen model needs, nor give the mass of a nucleus.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orarl.workers.model.head import (
    BANNED_LOGIT,
    Distribution,
    Entropy,
    Head,
    Scores,
    apply_softcap,
    concatenate_scores,
)
from orarl.workers.model.transfer import to_device

N_CHUNKS = 8  # so that a chunk's logits take about the memory of one layer's activations
MIN_CHUNK_ROWS = 256

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # `torch.compile`, or a function that does nothing


def chunk_rows(rows: int) -> int:
    """Return how many of `rows` positions have their logits in memory at once."""
    return max(MIN_CHUNK_ROWS, math.ceil(rows / N_CHUNKS))


def score_tokens(
    lm_head: Head,
    hidden: Tensor,  # [N, H]
    targets: Tensor,  # [N]
    distribution: Distribution,
    entropy: Entropy,
    compiler: Compiler,
) -> Scores:  # each [N]
    """Compute `Backend.score_tokens` for a head without a bias."""
    log_probs, top_p_log_probs, entropies = _FusedHead.apply(
        lm_head.layer.weight, hidden, targets, distribution, lm_head.softcap, compiler
    )
    if entropy is Entropy.SAMPLE:
        entropies = -log_probs
    if entropy is not Entropy.TRAINED:
        entropies = entropies.detach()
    return Scores(log_probs, top_p_log_probs.detach(), entropies)


def _softmax_statistics(
    logits: Tensor,  # [chunk, V]
    softcap: float | None,
    inverse_temperature: Tensor,  # [1]
    ban_offsets: Tensor,  # [V]
    targets: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's log-sum-exp, its target's log-prob, and its entropy."""
    scaled = (apply_softcap(logits, softcap) * inverse_temperature).add_(ban_offsets)
    log_sum_exp = scaled.logsumexp(-1, keepdim=True)
    log_probs = scaled.sub_(log_sum_exp)
    target_log_probs = log_probs.gather(-1, targets[:, None])[:, 0]
    entropy = -log_probs.exp().mul_(log_probs).sum(-1)
    return log_sum_exp[:, 0], target_log_probs, entropy


def _logits_gradient(
    logits: Tensor,  # [chunk, V]
    *,
    softcap: float | None,
    inverse_temperature: Tensor,
    ban_offsets: Tensor,
    targets: Tensor,  # this and the rest are [chunk]
    log_sum_exp: Tensor,
    entropy: Tensor,
    grad_log_prob: Tensor,
    grad_entropy: Tensor,
) -> Tensor:
    """Return the gradient of the logits. With p the softmax and H its entropy, that of the scaled logits is

    grad_log_prob * (onehot(target) - p) - grad_entropy * p * (log p + H).

    It is computed in place, so that eager mode holds few tensors of [chunk, V].
    """
    logits = apply_softcap(logits, softcap)
    log_probs = (logits * inverse_temperature).add_(ban_offsets).sub_(log_sum_exp[:, None])
    probs = log_probs.exp()
    factor = log_probs.add_(entropy[:, None]).mul_(-grad_entropy[:, None]).sub_(grad_log_prob[:, None])
    gradient = probs.mul_(factor)
    del log_probs, factor

    is_target = torch.arange(len(ban_offsets), device=logits.device) == targets[:, None]
    gradient = gradient.addcmul_(is_target, grad_log_prob[:, None]).mul_(inverse_temperature)
    if softcap is not None:
        gradient.mul_(1 - (logits / softcap).square())  # the derivative of tanh
    return gradient.to(logits.dtype)


class _FusedHead(torch.autograd.Function):
    """Hidden states to scores. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        hidden: Tensor,
        targets: Tensor,
        distribution: Distribution,
        softcap: float | None,
        compiler: Compiler,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # This is a float32 tensor, and not a number, so that multiplying by it also promotes the logits.
        inverse_temperature = torch.full((1,), 1 / distribution.temperature, device=weight.device)
        banned_ids = torch.tensor(distribution.banned, dtype=torch.long)
        ban_offsets = to_device(torch.zeros(len(weight)).index_fill_(0, banned_ids, BANNED_LOGIT), weight.device)
        statistics = compiler(_softmax_statistics)

        rows = chunk_rows(len(hidden))
        parts = []
        log_sum_exps = []
        for hidden_chunk, target_chunk in zip(hidden.split(rows), targets.split(rows), strict=True):
            logits = hidden_chunk @ weight.T
            log_sum_exp, log_probs, entropy = statistics(
                logits, softcap, inverse_temperature, ban_offsets, target_chunk
            )
            top_p_log_probs = log_probs
            if distribution.cuts:
                mass = distribution.nucleus_mass(distribution.log_softmax(apply_softcap(logits, softcap)))
                top_p_log_probs = log_probs - mass.log()
            del logits  # before the next chunk's are allocated
            parts.append(Scores(log_probs, top_p_log_probs, entropy))
            log_sum_exps.append(log_sum_exp)

        scores = concatenate_scores(parts)
        ctx.save_for_backward(
            weight, inverse_temperature, ban_offsets, hidden, targets, torch.cat(log_sum_exps), scores.entropy
        )
        ctx.logits_gradient = compiler(_logits_gradient)
        ctx.softcap = softcap
        return scores.log_probs, scores.top_p_log_probs, scores.entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, _: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        weight, inverse_temperature, ban_offsets, hidden, targets, log_sum_exp, entropy = ctx.saved_tensors
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[0] else None
        grad_hidden = torch.empty_like(hidden)

        rows = chunk_rows(len(hidden))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            grad_logits = ctx.logits_gradient(
                hidden[chunk] @ weight.T,
                softcap=ctx.softcap,
                inverse_temperature=inverse_temperature,
                ban_offsets=ban_offsets,
                targets=targets[chunk],
                log_sum_exp=log_sum_exp[chunk],
                entropy=entropy[chunk],
                grad_log_prob=grad_log_probs[chunk],
                grad_entropy=grad_entropy[chunk],
            )
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, hidden[chunk])
            grad_hidden[chunk] = grad_logits @ weight
            del grad_logits  # before the next chunk's are allocated
        return grad_weight, grad_hidden, None, None, None, None
