"""Float32 linear layers through oneDNN, which on x86 is up to twice as fast as `F.linear`'s BLAS."""

import platform
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = range(6, 97)  # measured: below this oneDNN does not repack, and above it repacking is amortised


def _product(x: Tensor, weight: Tensor) -> Tensor:  # [N, in], [out, in] -> [N, out]
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def _forward(x: Tensor, weight: Tensor) -> Tensor:
    # oneDNN repacks its second operand on every call, so the smaller one goes there.
    return _product(weight, x).t().contiguous() if len(x) in FEW_ROWS else _product(x, weight)


def _fits(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.is_cpu and x.numel() > 0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            _product(grad, weight.t()) if ctx.needs_input_grad[0] else None,
            _product(grad.t(), x.t()) if ctx.needs_input_grad[1] else None,
        )


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _fits(input):
            return F.linear(input, self.weight, self.bias)
        linear = _Linear.apply if torch.is_grad_enabled() else _forward
        output = linear(input.reshape(-1, input.shape[-1]).contiguous(), self.weight)
        output = output.view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def use_onednn(model: nn.Module) -> None:
    if torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


class _GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up, weight), keeping two of the four wide tensors that autograd would keep."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return _forward(F.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active, inner = F.silu(gate), _product(grad, weight.t())
        to_weight = _product(grad.t(), (active * up).t()) if ctx.needs_input_grad[2] else None
        return torch.ops.aten.silu_backward(inner * up, gate), active.mul_(inner), to_weight


def recompute_gates(model: nn.Module) -> None:
    """For models whose gated blocks are known to be the plain kind. They are half of the activations."""
    for module in model.modules():
        parts = dict(module.named_children())
        down, silu = parts.get("down_proj"), "SiLU" in type(parts.get("act_fn")).__name__
        if silu and len(parts) == 4 and isinstance(down, OneDnnLinear) and down.bias is None:
            module.forward = partial(_gated, module)


def _gated(module: Any, x: Tensor) -> Tensor:
    if not (_fits(x) and torch.is_grad_enabled()):
        return type(module).forward(module, x)
    rows = x.flatten(0, -2)
    return _GatedLinear.apply(module.gate_proj(rows), module.up_proj(rows), module.down_proj.weight).view(x.shape)
