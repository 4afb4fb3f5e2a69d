"""Linear layers on a CPU, through the faster of MKL and oneDNN, and with the operands in the faster order.

torch already sends bfloat16 to oneDNN, so those choices are about float32.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orarl.workers.backends.device import cpu_has_bfloat16

# Both libraries repack their second operand on every call. For these numbers of input rows it is faster to put the
# input there, and not the weight. This was measured: with fewer rows they do not repack, and with more it is amortised.
FEW_ROWS = range(6, 97)
MIN_WIDE_OUTPUTS = 1536


def _prefers_onednn() -> bool:
    """torch's BLAS on x86 is MKL, which is the faster of the two on Intel's processors, and half as fast on AMD's."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and cpu["architecture"] == "x86_64" and "Intel" not in cpu["cpu_name"]


ONEDNN = _prefers_onednn()
ONEDNN_BFLOAT16 = ONEDNN and cpu_has_bfloat16()  # where only oneDNN, and not MKL, uses the bfloat16 instructions
# Before Zen 5, which this CPU flag marks, MKL is as fast except for a few rows on a wide weight, and it adds in place.
MKL_KEEPS_UP = torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_vp2intersect")

# What stands in for each group of layers during a step of `DecodeWeights`. At all other times it is empty.
decode_linears: dict[tuple[nn.Module, ...], Callable[[Tensor], Tensor]] = {}


def packing_library(dtype: torch.dtype) -> str | None:
    """Return the library into whose layout it pays to pack weights ahead of time, if there is one."""
    if not torch.backends.mkldnn.is_available():
        return None
    if dtype == torch.bfloat16:
        return "onednn" if cpu_has_bfloat16() else None
    if ONEDNN:
        return None if MKL_KEEPS_UP else "onednn"
    return "mkl" if torch.backends.mkl.is_available() else None


def is_supported(x: Tensor) -> bool:
    """Return whether this module's kernels can take the tensor."""
    return x.dtype in (torch.float32, torch.bfloat16) and x.is_cpu and x.numel() > 0


def _uses_onednn(a: Tensor, b: Tensor, gradient: bool) -> bool:
    if not ONEDNN or a.dtype != torch.float32:
        return False
    if not MKL_KEEPS_UP:
        return True
    return not gradient and len(a) >= MIN_WIDE_OUTPUTS and len(b) in FEW_ROWS


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b.T. `b` may be packed."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


def product(a: Tensor, b: Tensor, onto: Tensor | None = None, gradient: bool = False) -> Tensor:
    """Return a @ b.T, added in place to `onto` if that is given. `gradient` says that it is a weight's gradient."""
    if _uses_onednn(a, b, gradient):
        result = onednn_product(a, b)
        return result if onto is None else onto.add_(result)
    return F.linear(a, b) if onto is None else onto.addmm_(a, b.t())


def project(x: Tensor, weight: Tensor) -> Tensor:  # [N, in], [out, in] -> [N, out]
    """Return x @ weight.T, which may not be contiguous."""
    min_rows = 2 if ONEDNN and MKL_KEEPS_UP else FEW_ROWS.start
    if x.dtype == torch.float32 and min_rows <= len(x) < FEW_ROWS.stop:
        return product(weight, x).t()
    return product(x, weight)


def weight_gradient(weight: Tensor, grad_output: Tensor, x: Tensor) -> Tensor | None:
    """Return a linear layer's weight gradient to autograd, or add it to an existing `.grad` and return None."""
    if not weight.requires_grad:
        return None
    if weight.grad is None:
        return product(grad_output.t(), x.t(), gradient=True)
    product(grad_output.t(), x.t(), weight.grad, gradient=True)
    return None


class _Linear(torch.autograd.Function):
    """x @ weight.T, with `product` in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return project(x, weight).contiguous()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad_output, weight.t()) if ctx.needs_input_grad[0] else None
        return grad_x, weight_gradient(weight, grad_output, x)


class CpuLinear(nn.Linear):
    """An `nn.Linear` that uses this module's kernels where it can."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_supported(input):
            return F.linear(input, self.weight, self.bias)
        if (self,) in decode_linears:
            return decode_linears[self,](input.reshape(-1, input.shape[-1])).view(*input.shape[:-1], -1)
        linear = _Linear.apply if torch.is_grad_enabled() else project
        output = linear(input.reshape(-1, input.shape[-1]), self.weight)
        output = output.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scaling * x @ down.T @ up.T` to its layer's output."""

    down: Tensor  # A, [rank, in]
    up: Tensor  # B, [out, rank]
    scaling: float


def adapter_of(layer: Any) -> Adapter | None:
    """Return the adapter of a layer that peft has wrapped, unless it is switched off."""
    if isinstance(layer, nn.Linear) or layer.disable_adapters:
        return None
    (name,) = layer.lora_A
    return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def use_cpu_linears(model: nn.Module) -> None:
    """Turn every plain `nn.Linear` of the model into a `CpuLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear
