"""Faster forms of the linear layers, for decode steps, in which the weights do not change and the rows are few."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orarl.workers.backends.cpu import linear

# Copies of the weights are made only after so many steps, so that short responses go without.
JOIN_AFTER = 2
PACK_AFTER = {"onednn": 6, "mkl": 32}  # about as many steps as it takes to earn the packing back
MIN_PACKED_SIDE = 512  # MKL reserves 8 MB or more beside each packed weight, however small it is
MAX_FROZEN_COPY_BYTES = 2**30


class JoinedLinear:
    """Linear layers that read one input, with any LoRA adapters, as one layer whose outputs lie side by side."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.weights: list[Tensor] = [layer.weight for layer in layers]
        self.trains = all(weight.requires_grad for weight in self.weights)
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.adapter = _join_adapters(layers)
        self.packed_for: str | None = None  # the library in whose layout `packed` is

    def join(self) -> None:
        """Copy the weights into one matrix, which takes one product."""
        if len(self.weights) > 1:
            self.weights = [torch.cat(self.weights)]

    def pack(self, library: str, rows: int) -> None:
        """Copy the joined weight into a library's own layout, which it would otherwise do in every product."""
        (weight,) = self.weights
        if min(weight.shape) < MIN_PACKED_SIDE:
            return
        self.packed_for = library
        if library == "mkl":
            self.packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
        else:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            self.weights = []

    def __call__(self, x: Tensor) -> Tensor:  # [N, in] -> [N, all outs], contiguous
        output = self._product(x)
        if self.bias is not None:
            output += self.bias
        if self.adapter is not None:
            down, up = self.adapter
            output.addmm_(x @ down.T, up.T)
        return output

    def _product(self, x: Tensor) -> Tensor:
        if self.packed_for == "onednn":
            return linear.onednn_product(x, self.packed)
        if self.packed_for == "mkl":
            return torch.ops.mkl._mkl_linear(x, self.packed, self.weights[0], None, len(x))
        outputs = [linear.project(x, weight) for weight in self.weights]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def _join_adapters(layers: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """Return one adapter that does the work of the layers' own: their As stacked, and their scaled Bs on a diagonal."""
    adapters = [linear.adapter_of(layer) for layer in layers]
    if not any(adapters):
        return None
    downs = []
    ups = []
    for layer, adapter in zip(layers, adapters, strict=True):
        if adapter is None:
            ups.append(layer.weight.new_zeros(len(layer.weight), 0))
        else:
            downs.append(adapter.down)
            ups.append(adapter.up * adapter.scaling)
    return torch.cat(downs), torch.block_diag(*ups)


class DecodeWeights:
    """A `JoinedLinear` for every linear layer of some modules, for as long as their weights do not change.

    Trainable weights are copied, since the copies take the memory that their gradients have left. Frozen ones are
    copied only if they are few, and in bfloat16, where they then take as much as in float32.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        groups = [group for module in modules for group in getattr(module, "joinable_layers", ())]  # of lean blocks
        grouped = {part for group in groups for layer in group for part in layer.modules()}
        groups += [(module,) for module in modules if isinstance(module, linear.CpuLinear) and module not in grouped]
        with torch.no_grad():
            self.linears = {group: JoinedLinear(group) for group in groups if linear.is_supported(group[0].weight)}

        frozen = [weight for joined in self.linears.values() if not joined.trains for weight in joined.weights]
        are_few = sum(weight.nbytes for weight in frozen) <= MAX_FROZEN_COPY_BYTES
        copies_frozen = are_few and all(weight.dtype == torch.bfloat16 for weight in frozen)
        self.to_copy = [joined for joined in self.linears.values() if joined.trains or copies_frozen]
        self.library = linear.packing_library(self.to_copy[0].weights[0].dtype) if self.to_copy else None
        self.n_steps = 0

    @contextmanager
    def step(self, rows: int) -> Iterator[None]:
        """Let the layers find their faster forms during one decode step of `rows` rows."""
        if self.n_steps == JOIN_AFTER:
            for joined in self.to_copy:
                joined.join()
        if self.library and self.n_steps == PACK_AFTER[self.library]:
            for joined in self.to_copy:
                joined.pack(self.library, rows)
        self.n_steps += 1
        linear.decode_linears.update(self.linears)
        try:
            yield
        finally:
            linear.decode_linears.clear()
