"""`model.backend=cuda`: few and large kernels, and few waits for the host."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from orarl.models import Family
from orarl.workers.backends.cuda import attention, graphs, head
from orarl.workers.backends.reference import Backend, StepContext
from orarl.workers.model.decoders import Capture
from orarl.workers.model.head import Distribution, Entropy, Head, Scores
from orarl.workers.model.packing import Pack
from orarl.workers.model.recurrent import DeltaRule

HEAD_SIZE_MULTIPLE = 8  # what the memory-efficient attention kernel needs


class CudaBackend(Backend):
    """The backend for any GPU and any dtype. Its attention makes one call for each segment."""

    name = "cuda"
    bundles_responses = False  # a fused kernel needs no mask to continue a prompt
    check_every = 8
    decode_width_multiple = 64  # which also aligns the rows of a mask, as the kernel needs
    preferred_micro_batch_tokens = 16384
    copies_keys_per_head = True

    def __init__(self, compiles: bool = False) -> None:
        self.compiles = compiles

    def __str__(self) -> str:
        return f"{self.name} (compiled)" if self.compiles else self.name

    def _maybe_compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=True) if self.compiles else function

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        # The compiled code stops wherever tokens mix, and reads only tensors. So it serves every layer and every tree.
        if self.compiles and (family.llama_blocks or family.recurrent_layer):
            for layer in layers:
                layer.forward = partial(_forward_compiled_for_packs, self._maybe_compile(layer.forward), layer.forward)

    def prepare_decoding(self, *modules: nn.Module) -> StepContext:
        adapted = [layer for module in modules for layer in module.modules() if hasattr(layer, "lora_A")]
        return lambda rows: graphs.fused_adapters(adapted)

    def graph_capture(self) -> Capture | None:
        return graphs.GraphCapture() if torch.cuda.is_available() else None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        # Of the fused kernels, only flash attention takes grouped-query attention.
        repeats = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
        return super().attend(query, key, value, scale, **masking)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        if query.shape[2] == key.shape[2]:
            return super().attend_causally(query, key, value, scale)
        return self.attend(query, key, value, scale, attn_mask=causal_lower_right(query.shape[2], key.shape[2]))

    def attend_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        *batch_and_heads, n_queries, head_size = query.shape
        if head_size % HEAD_SIZE_MULTIPLE:
            return super().attend_with_lse(query, key, value, mask, scale)
        if mask is not None:
            mask = mask.expand(*batch_and_heads, n_queries, -1)
        output, log_sum_exp, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, mask, compute_log_sumexp=True, scale=scale
        )
        return output, log_sum_exp[:, :, :n_queries]  # the kernel pads it

    def head_rows(self, rows: int, vocabulary: int) -> int:
        return head.chunk_rows(rows)

    def score_tokens(
        self, lm_head: Head, hidden: Tensor, targets: Tensor, distribution: Distribution, entropy: Entropy
    ) -> Scores:
        if lm_head.layer.bias is not None:
            return super().score_tokens(lm_head, hidden, targets, distribution, entropy)
        return head.score_tokens(lm_head, hidden, targets, distribution, entropy, self._maybe_compile)


class FlashBackend(CudaBackend):
    """The backend for 16-bit dtypes, on flash attention. A layer makes as many calls for many rows as for one."""

    copies_keys_per_head = False

    def __init__(self, compiles: bool = False) -> None:
        super().__init__(compiles)
        self.packs_sequences = importlib.util.find_spec("fla") is not None

    def attend_pack(
        self, pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if query.shape[-1] > attention.MAX_HEAD_SIZE:
            return super().attend_pack(pack, layer, query, key, value, scale, window)
        return attention.attend_pack(pack, layer, query, key, value, scale, window)

    def delta_rule(self, module: nn.Module, decoding: bool) -> DeltaRule:
        if not self.packs_sequences:
            return super().delta_rule(module, decoding)
        from fla.ops import gated_delta_rule as kernels

        return kernels.fused_recurrent_gated_delta_rule if decoding else kernels.chunk_gated_delta_rule


def _forward_compiled_for_packs(
    compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # A decode step is so small that entering compiled code would cost what it saves.
    forward = compiled if isinstance(kwargs["layout"], Pack) else eager
    return forward(*args, **kwargs)
