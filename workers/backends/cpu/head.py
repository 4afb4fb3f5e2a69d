"""The LM head and its softmax as one operation, which saves no logits, and works on pieces that fit the CPU's cache.

Plain autograd makes several float32 tensors of each chunk's logits, and every pass over one waits for memory.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from orarl.workers.backends.cpu import linear
from orarl.workers.model.head import Distribution, Scores, probabilities

CHUNK_ROWS = 512  # the positions of one product with the head's weight
PIECE_LOGITS = 2**20  # the logits of one softmax


def score_tokens(
    weight: Tensor,  # [V, H]
    hidden: Tensor,  # [N, H]
    targets: Tensor,  # [N]
    distribution: Distribution,
    exact_entropy: bool,
) -> Scores:  # each [N]
    """Compute `Backend.score_tokens` for a head with no bias and no soft cap. The entropy has no gradient."""
    return Scores(*_Head.apply(weight, hidden, targets, distribution, exact_entropy))


def _slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))


def _pieces(logits: Tensor) -> Iterator[slice]:
    rows, vocabulary = logits.shape
    return _slices(rows, math.ceil(PIECE_LOGITS / vocabulary))


class _Head(torch.autograd.Function):
    """Hidden states to scores. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, hidden: Tensor, targets: Tensor, distribution: Distribution, exact_entropy: bool
    ) -> tuple[Tensor, ...]:
        scores = Scores._make(torch.empty(len(hidden)) for _ in Scores._fields)
        for chunk in _slices(len(hidden), CHUNK_ROWS):
            logits = linear.product(hidden[chunk], weight)
            for piece in _pieces(logits):
                log_probs = distribution.log_softmax(logits[piece])
                chosen = log_probs.gather(1, targets[chunk][piece, None])[:, 0]
                nucleus_log_mass = distribution.nucleus_mass(log_probs).log() if distribution.cuts else 0
                entropy = -probabilities(log_probs).mul_(log_probs).sum(1) if exact_entropy else -chosen
                scores.log_probs[chunk][piece] = chosen
                scores.top_p_log_probs[chunk][piece] = chosen - nucleus_log_mass
                scores.entropy[chunk][piece] = entropy
            del logits  # before the next chunk's are allocated
        ctx.save_for_backward(weight, hidden, targets)
        ctx.distribution = distribution
        ctx.mark_non_differentiable(scores.top_p_log_probs, scores.entropy)
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        weight, hidden, targets = ctx.saved_tensors
        distribution = ctx.distribution
        grad_scaled = grad_log_probs[:, None] / distribution.temperature
        grad_hidden = torch.empty_like(hidden)
        grad_weight = weight.grad  # as in `linear.weight_gradient`, a gradient that exists is added to in place
        for chunk in _slices(len(hidden), CHUNK_ROWS):
            logits = linear.product(hidden[chunk], weight)
            for piece in _pieces(logits):
                # Each logit is replaced by its gradient, which is grad * (onehot(target) - p) / temperature.
                grad = grad_scaled[chunk][piece]
                gradient = probabilities(distribution.log_softmax(logits[piece])).mul_(-grad)
                logits[piece] = gradient.scatter_add_(1, targets[chunk][piece, None], grad)
            grad_hidden[chunk] = linear.product(logits, weight.t())
            if weight.requires_grad:
                grad_weight = linear.product(logits.t(), hidden[chunk].t(), grad_weight, gradient=True)
            del logits
        return grad_weight if weight.grad is None else None, grad_hidden, None, None, None
