"""Attention in bfloat16 on oneDNN's products, a chunk of queries at a time.

torch's kernel calls MKL, which does not use the bfloat16 instructions of AMD's processors. There this takes half the
time, and its backward pass a quarter.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHUNK_QUERIES = 256  # the queries whose scores are in memory at once
MAX_ROUNDED_SCORE = 32  # past this, bfloat16 has steps of 0.25


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Compute `Backend.attend` with an additive mask [T, S] or, without one, causally."""
    return _Attention.apply(query, key, value, scale, mask)


def attend_with_lse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Compute `Backend.attend_with_lse`."""
    scores, shift = _scores(query, key.contiguous(), mask, scale)
    probs = scores.softmax(-1)
    # For any one key, its score less the log of its weight is the log-sum-exp. The likeliest has the most digits.
    top_score = scores.float().amax(-1, keepdim=True).add_(shift)
    log_sum_exp = top_score.sub_(probs.float().amax(-1, keepdim=True).log_())
    return probs @ value.contiguous(), log_sum_exp[..., 0]


def _scores(queries: Tensor, keys: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor | float]:
    """Return the masked scores [..., Q, S] less a shift for each query, and that shift.

    A product is rounded to bfloat16. That would spoil scores which are all large, as where keys have a bias. Those are
    computed again, and each query's largest is subtracted before the rounding. The scores that matter are then near 0.
    """

    def scores_plus(offset: Tensor | None) -> Tensor:
        scores = queries.new_empty(*queries.shape[:-1], keys.shape[-2])
        if offset is not None:
            scores.copy_(offset)
        beta = 0 if offset is None else 1
        scores.flatten(0, -3).baddbmm_(queries.flatten(0, -3), keys.flatten(0, -3).mT, beta=beta, alpha=scale)
        return scores

    scores = scores_plus(mask)
    if scores[..., 0].abs().max() <= MAX_ROUNDED_SCORE:  # the first key stands for all, unless it is masked
        return scores, 0.0
    shift = scores.amax(-1, keepdim=True)
    return scores_plus(-shift if mask is None else mask - shift), shift


class _Chunk(NamedTuple):
    """Some queries, and their attention weights. The heads that read one kv head are one sequence of queries."""

    tokens: slice
    seen: slice  # the keys that any of them sees
    queries: Tensor  # [kv heads, heads per kv head * tokens, D]
    probs: Tensor  # [kv heads, heads per kv head * tokens, seen]


def _chunks(query: Tensor, keys: Tensor, scale: float, mask: Tensor | None) -> Iterator[_Chunk]:
    _, heads, n_queries, head_size = query.shape
    kv_heads, n_keys, _ = keys.shape
    for start in range(0, n_queries, CHUNK_QUERIES):
        end = min(start + CHUNK_QUERIES, n_queries)
        tokens = slice(start, end)
        seen = slice(0, n_keys - n_queries + end)  # the queries are the last of the keys' tokens, and see no later one
        if mask is None:
            chunk_mask = query.new_full((end - start, end), -torch.inf).triu_(start + 1)
        else:
            chunk_mask = mask[tokens, seen]
        queries = query[0, :, tokens].reshape(kv_heads, -1, head_size)
        scores, _ = _scores(queries, keys[:, seen], chunk_mask.repeat(heads // kv_heads, 1), scale)
        yield _Chunk(tokens, seen, queries, scores.softmax(-1))


class _Attention(torch.autograd.Function):
    """It saves no attention weights. The backward pass computes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        _, heads, n_queries, head_size = query.shape
        values = value[0].contiguous()
        output = query.new_empty(1, n_queries, heads, head_size)
        for chunk in _chunks(query, key[0].contiguous(), scale, mask):
            attended = chunk.probs @ values[:, chunk.seen]
            output[0, chunk.tokens] = attended.view(heads, -1, head_size).transpose(0, 1)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        _, heads, _, head_size = query.shape
        keys = key[0].contiguous()
        values = value[0].contiguous()
        grad_query = torch.empty_like(query)
        grad_keys = torch.zeros(keys.shape)
        grad_values = torch.zeros(values.shape)
        for tokens, seen, queries, probs in _chunks(query, keys, ctx.scale, mask):
            grad = grad_output[0, tokens].transpose(0, 1).reshape(queries.shape)
            grad_scores = torch._softmax_backward_data(grad @ values[:, seen].mT, probs, -1, probs.dtype)
            grad_query[0, :, tokens] = (grad_scores @ keys[:, seen]).view(heads, -1, head_size) * ctx.scale
            grad_keys[:, seen].add_(grad_scores.mT @ queries, alpha=ctx.scale)
            grad_values[:, seen].add_(probs.mT @ grad)
        return grad_query, grad_keys[None].to(key.dtype), grad_values[None].to(value.dtype), None, None
