"""`model.backend=cpu`: faster linear layers, decoder layers, attention and head on a CPU.

Its layers add their weights' gradients to `.grad` in place. So `backward` is right, and `torch.autograd.grad` is not.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orarl.models import Family
from orarl.workers.backends.cpu import attention, block, head, linear
from orarl.workers.backends.cpu.decode_weights import DecodeWeights
from orarl.workers.backends.reference import Backend, StepContext
from orarl.workers.model.head import Distribution, Entropy, Head, Scores

LONG_PROMPT_TOKENS = 256  # past this, a prompt's attention is spread over the query heads
MANY_KEYS = 4096  # of a decode step, over all rows and heads. With fewer, torch's single call is faster


class CpuBackend(Backend):
    """The backend for a CPU."""

    name = "cpu"
    rounded_backward_passes = 4  # so most updates make no float32 copy of the gradient, at little more rounding

    def prepare(self, model: nn.Module) -> None:
        linear.use_cpu_linears(model)

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        if self.has_lean_blocks(config, family):
            block.use_lean_blocks(layers)

    def has_lean_blocks(self, config: Any, family: Family) -> bool:
        return family.llama_blocks and config.hidden_act == "silu" and not getattr(config, "mlp_bias", False)

    def prepare_unsharded(self, model: Any) -> None:
        embedding = model.get_input_embeddings()
        if embedding.weight is model.get_output_embeddings().weight:
            # The few rows of a sparse gradient are added to the head's dense one, and no table of zeros is made.
            embedding.sparse = True

    def prepare_decoding(self, *modules: nn.Module) -> StepContext:
        return DecodeWeights(modules).step

    def attend_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        if _prefers_onednn(query) and key.shape[:-1].numel() >= MANY_KEYS:
            return attention.attend_with_lse(query, key, value, mask, scale)
        return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        mask = masking.get("attn_mask")
        if _prefers_onednn(query) and (mask is None or mask.is_floating_point()):
            return attention.attend(query, key, value, scale, mask)
        return super().attend(query, key, value, scale, **masking)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        n_queries = query.shape[2]
        if n_queries <= LONG_PROMPT_TOKENS or n_queries != key.shape[2] or _prefers_onednn(query):
            return super().attend_causally(query, key, value, scale)

        # The kernel's backward pass uses one thread per kv head. So each query head gets its own view of its kv head.
        query = query.squeeze(0).unflatten(0, (key.shape[1], -1))  # [kv heads, heads per kv head, T, D]
        key = key.transpose(0, 1).expand(-1, query.shape[1], -1, -1)
        value = value.transpose(0, 1).expand(-1, query.shape[1], -1, -1)
        output = F.scaled_dot_product_attention(query, key, value, scale=scale, is_causal=True)
        return output.flatten(0, 1).transpose(0, 1)[None]

    def score_tokens(
        self, lm_head: Head, hidden: Tensor, targets: Tensor, distribution: Distribution, entropy: Entropy
    ) -> Scores:
        is_plain = lm_head.layer.bias is None and lm_head.softcap is None
        if not is_plain or entropy is Entropy.TRAINED or not linear.is_supported(hidden):
            return super().score_tokens(lm_head, hidden, targets, distribution, entropy)
        return head.score_tokens(lm_head.layer.weight, hidden, targets, distribution, entropy is Entropy.EXACT)


def _prefers_onednn(query: Tensor) -> bool:
    return query.dtype == torch.bfloat16 and query.is_cpu and linear.ONEDNN_BFLOAT16
