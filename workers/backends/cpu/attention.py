"""Attention in bfloat16, with a backward pass on oneDNN's products.

torch's kernel calls MKL, which does not use the bfloat16 instructions of AMD's processors. Its backward pass takes four
times as long as its forward pass there, and this one about as long.
"""

from typing import Any

import torch
from torch import Tensor

CHUNK_QUERIES = 256  # the queries whose scores are in memory at once


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
    """Compute `Backend.attend` with an additive mask [T, S] or, without one, causally."""
    return _Attention.apply(query, key, value, scale, mask).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """torch's forward pass, which saves no scores. The backward pass computes them again, a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        output, log_sum_exp = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=mask is None, attn_mask=mask, scale=scale
        )
        ctx.save_for_backward(query, key, value, log_sum_exp, mask)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, log_sum_exp, mask = ctx.saved_tensors
        _, heads, n_queries, head_size = query.shape
        kv_heads = key.shape[1]
        keys = key[0].contiguous()  # [kv heads, S, D]
        values = value[0].contiguous()

        def by_kv_head(tensor: Tensor) -> Tensor:  # [heads, T, X] -> [kv heads, heads per kv head * T, X]
            return tensor.reshape(kv_heads, -1, tensor.shape[-1])

        grad_query = torch.empty_like(query)
        grad_keys = torch.zeros(keys.shape)
        grad_values = torch.zeros(values.shape)
        for start in range(0, n_queries, CHUNK_QUERIES):
            end = min(start + CHUNK_QUERIES, n_queries)
            if mask is None:
                chunk_mask = query.new_full((end - start, end), -torch.inf).triu_(start + 1)
            else:
                chunk_mask = mask[start:end]
            seen = slice(0, chunk_mask.shape[1])
            queries = by_kv_head(query[0, :, start:end])
            grad = by_kv_head(grad_output[0, :, start:end])

            # The product is shifted before it is rounded. So the scores that matter are near 0, and keep their digits.
            shift = chunk_mask - log_sum_exp[0, :, start:end, None].to(query.dtype)
            probs = by_kv_head(shift).baddbmm_(queries, keys[:, seen].mT, alpha=ctx.scale).softmax(-1)
            grad_scores = torch._softmax_backward_data(grad @ values[:, seen].mT, probs, -1, probs.dtype)
            grad_query[0, :, start:end] = (grad_scores @ keys[:, seen]).view(heads, -1, head_size) * ctx.scale
            grad_keys[:, seen].add_(grad_scores.mT @ queries, alpha=ctx.scale)
            grad_values[:, seen].add_(probs.mT @ grad)
        return grad_query, grad_keys[None].to(key.dtype), grad_values[None].to(value.dtype), None, None
