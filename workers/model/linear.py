"""Float32 linear layers through oneDNN, which on x86 is up to twice as fast as `F.linear`'s BLAS."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = range(12, 97)  # measured: below this oneDNN does not repack, and above it repacking is amortised


def _product(x: Tensor, weight: Tensor) -> Tensor:  # [N, in], [out, in] -> [N, out]
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # oneDNN repacks its second operand on every call, so the smaller one goes there.
        return _product(weight, x).t().contiguous() if len(x) in FEW_ROWS else _product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return (
            _product(grad, weight.t()) if ctx.needs_input_grad[0] else None,
            _product(grad.t(), x.t()) if ctx.needs_input_grad[1] else None,
        )


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or input.device.type != "cpu" or input.numel() == 0:
            return F.linear(input, self.weight, self.bias)
        output = _Linear.apply(input.reshape(-1, input.shape[-1]).contiguous(), self.weight)
        output = output.view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def use_onednn(model: nn.Module) -> None:
    if torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear
