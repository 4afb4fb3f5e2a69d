"""Float32 linear layers on CPU, through the faster library and with the operands in the faster order."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = range(6, 97)  # measured: below this the libraries do not repack, and above it repacking is amortised
WIDE = 1536  # outputs
JOIN_AFTER = 2  # passes
PACK_AFTER = 32  # passes; packing costs about as much as it saves in 16, so short answers go without
LEAST_PACKED_SIDE = 512  # MKL reserves 8 MB or more beside each packed weight, however small


def _prefers_onednn() -> bool:
    """torch's BLAS on x86 is MKL: the faster of the two on Intel's processors, and half as fast on AMD's."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and cpu["architecture"] == "x86_64" and "Intel" not in cpu["cpu_name"]


ONEDNN = _prefers_onednn()
# Before Zen 5, which this flag marks, MKL is as fast but for a few rows on a wide weight, and it adds in place.
MKL_KEEPS_UP = torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_vp2intersect")
_packed: dict[Tensor, Tensor] = {}  # by weight; empty outside `PackedWeights.one_pass`
joined: dict[Tensor, Tensor] = {}  # likewise: the weights that read one input, as one, by the first of them


def can_pack() -> bool:
    return not ONEDNN and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def fits(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cpu and x.numel() > 0


def _is_for_onednn(a: Tensor, b: Tensor, gradient: bool) -> bool:
    if not (ONEDNN and MKL_KEEPS_UP):
        return ONEDNN
    return not gradient and len(a) >= WIDE and len(b) in FEW_ROWS


def product(a: Tensor, b: Tensor, onto: Tensor | None = None, gradient: bool = False) -> Tensor:
    """a @ b.T, added in place to `onto` if there is one."""
    if onto is None and b in _packed:
        return torch.ops.mkl._mkl_linear(a, _packed[b], b, None, a.shape[0])
    if _is_for_onednn(a, b, gradient):
        result = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
        return result if onto is None else onto.add_(result)
    return F.linear(a, b) if onto is None else onto.addmm_(a, b.t())


def project(x: Tensor, weight: Tensor) -> Tensor:  # [N, in], [out, in] -> [N, out], perhaps not contiguous
    # The second operand is repacked on every call, so the smaller one goes there.
    fewest = 2 if ONEDNN and MKL_KEEPS_UP else FEW_ROWS.start
    if fewest <= len(x) < FEW_ROWS.stop and weight not in _packed:
        return product(weight, x).t()
    return product(x, weight)


def weight_gradient(weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
    """What a backward pass returns for a layer's weight: nothing, if it could add to the gradient that is there."""
    if not weight.requires_grad:
        return None
    if weight.grad is None:
        return product(grad.t(), x.t(), gradient=True)
    product(grad.t(), x.t(), weight.grad, gradient=True)
    return None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return project(x, weight).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(grad, weight.t()) if ctx.needs_input_grad[0] else None, weight_gradient(weight, grad, x)


class CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not fits(input):
            return F.linear(input, self.weight, self.bias)
        linear = _Linear.apply if torch.is_grad_enabled() else project
        output = linear(input.reshape(-1, input.shape[-1]), self.weight).contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def use_cpu_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear


class PackedWeights:
    """Copies for many passes between which the weights do not change: joined, and with MKL in its own layout.

    Only trainable weights get one: it takes the room that their gradients have left.
    """

    def __init__(self, *modules: nn.Module) -> None:
        parts = [module for part in modules for module in part.modules()]
        self.weights = [
            m.weight for m in parts if isinstance(m, CpuLinear) and fits(m.weight) and m.weight.requires_grad
        ]
        self.alike = [own for module in parts for own in getattr(module, "read_together", ())]
        self.passes = 0
        self.joined: dict[Tensor, Tensor] = {}
        self.packed: dict[Tensor, Tensor] = {}

    @contextmanager
    def one_pass(self, rows: int) -> Iterator[None]:
        if self.passes == JOIN_AFTER:
            for weights in ([layer.weight for layer in layers] for layers in self.alike):
                if (rest := set(self.weights)) >= set(weights):
                    self.joined[weights[0]] = whole = torch.cat(weights)
                    self.weights = [*rest.difference(weights), whole]
        if self.passes == PACK_AFTER and can_pack():
            for weight in (weight for weight in self.weights if min(weight.shape) >= LEAST_PACKED_SIDE):
                self.packed[weight] = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
        self.passes += 1
        _packed.update(self.packed)
        joined.update(self.joined)
        try:
            yield
        finally:
            _packed.clear()
            joined.clear()
