"""`model.backend=cpu`. Its layers add their weights' gradients to `.grad` in place, so only `backward` is right."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from orarl.models import Family
from orarl.workers.backends.cpu import block, linear
from orarl.workers.backends.reference import Backend

LONG = 256  # tokens, past which a prompt's attention is called by head


class CpuBackend(Backend):
    """Faster linear layers, blocks and attention for float32 on a CPU."""

    name = "cpu"

    def prepare(self, model: nn.Module) -> None:
        linear.use_cpu_linears(model)

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        if self.has_lean_blocks(config, family):
            block.use_lean_blocks(layers)

    def has_lean_blocks(self, config: Any, family: Family) -> bool:
        return family.llama_blocks and config.hidden_act == "silu" and not getattr(config, "mlp_bias", False)

    def prepare_unsharded(self, model: Any) -> None:
        table = model.get_input_embeddings()
        if table.weight is model.get_output_embeddings().weight:
            table.sparse = True  # its few rows are added to the head's dense gradient, in place of a table of zeros

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """The kernel's backward pass uses one thread per key head, so each query head gets its own view of one."""
        if not LONG < query.shape[2] == key.shape[2]:
            return super().attend_causally(query, key, value, scale)
        grouped = query.squeeze(0).unflatten(0, (key.shape[1], -1))  # [kv heads, heads per kv head, T, D]
        key, value = (x.transpose(0, 1).expand(-1, grouped.shape[1], -1, -1) for x in (key, value))
        output = F.scaled_dot_product_attention(grouped, key, value, scale=scale, is_causal=True)
        return output.flatten(0, 1).transpose(0, 1)[None]

    def decoding(self, *modules: nn.Module) -> Callable[[int], AbstractContextManager[None]]:
        return linear.PackedWeights(*modules).one_pass
