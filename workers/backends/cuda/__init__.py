"""`model.backend=cuda`: few and large kernels, and few waits for the host."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from orarl.models import Family
from orarl.workers.backends.cuda import attention, head
from orarl.workers.backends.reference import Backend
from orarl.workers.model.head import Distribution, Entropy, Head, Scores
from orarl.workers.model.packing import Pack


class CudaBackend(Backend):
    """For any card and type. Attention takes a call for each segment."""

    name = "cuda"
    bundles_responses = False  # a fused kernel needs no mask to continue a prompt
    check_every = 8
    lane_rows = 64  # decoding waits for the keys to be read, not for the scores
    pass_tokens = 16384
    copies_keys_per_head = True

    def __init__(self, compiles: bool = False) -> None:
        self.compiles = compiles

    def __str__(self) -> str:
        return self.name + " (compiled)" * self.compiles

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=True) if self.compiles else function

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        """Only tensors enter the compiled code: it stops where tokens mix, and so serves every layer and every tree."""
        if self.compiles and (family.llama_blocks or family.recurrent_layer):
            for layer in layers:
                layer.forward = partial(_forward, self._fused(layer.forward), layer.forward)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        # Of the fused kernels only flash takes grouped heads.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return super().attend(query, key, value, scale, **masking)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        if query.shape[2] == key.shape[2]:
            return super().attend_causally(query, key, value, scale)
        return self.attend(query, key, value, scale, attn_mask=causal_lower_right(query.shape[2], key.shape[2]))

    def head_rows(self, rows: int, vocabulary: int) -> int:
        return head.chunk_rows(rows)

    def score_tokens(
        self, output: Head, hidden: Tensor, targets: Tensor, distribution: Distribution, entropy: Entropy
    ) -> Scores:
        if output.layer.bias is not None:
            return super().score_tokens(output, hidden, targets, distribution, entropy)
        return head.score_tokens(output, hidden, targets, distribution, entropy, self._fused)


class FlashBackend(CudaBackend):
    """For bfloat16, on the cards that have it. A layer makes as many calls for many rows as for one."""

    copies_keys_per_head = False
    attend_pack = staticmethod(attention.attend_pack)

    def __init__(self, compiles: bool = False) -> None:
        super().__init__(compiles)
        self.packs_sequences = importlib.util.find_spec("fla") is not None

    def delta_rule(self, module: nn.Module, decoding: bool) -> Callable[..., tuple[Tensor, Tensor]]:
        if not self.packs_sequences:
            return super().delta_rule(module, decoding)
        from fla.ops import gated_delta_rule as rules

        return rules.fused_recurrent_gated_delta_rule if decoding else rules.chunk_gated_delta_rule


def _forward(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A decode step is so small that entering compiled code would cost what it saves."""
    return (compiled if isinstance(kwargs["layout"], Pack) else plain)(*args, **kwargs)
