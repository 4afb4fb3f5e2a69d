"""`model.quantize=nf4`: the blocks' frozen matrices in 4 bits, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from orarl.errors import InputError
from orarl.workers.model.building import decoder_layers

BLOCK = 64  # values that share one float32 scale
BYTES = 1 / 2 + 4 / BLOCK  # per value


class Nf4Linear(nn.Module):
    """Its matrix is a buffer, so every rank holds it whole. bitsandbytes' own layer is a parameter that FSDP2 would
    have to gather, and on some CPUs it repacks itself, outside training mode, into a form that has no backward pass."""

    packed: Tensor
    scales: Tensor

    def __init__(self, plain: nn.Linear, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        weight = plain.weight.detach()
        self.shape, self.bias = weight.shape, plain.bias
        if weight.is_meta:
            packed = weight.new_empty(-(-weight.numel() // 2), 1, dtype=torch.uint8)
            scales = weight.new_empty(-(-weight.numel() // BLOCK), dtype=torch.float32)
        else:
            packed, state = quantize_4bit(weight.to(device), blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def _state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, self.shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, self.packed, self._state(x.dtype), bias=self.bias)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        """The matrix that it multiplies by."""
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self._state(dtype))


def quantizable(model: Any) -> dict[str, nn.Linear]:
    """The linear layers of the language model's blocks, without their adapters."""
    inside = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {n: m for n, m in model.named_modules() if m in inside and isinstance(m, nn.Linear) and ".lora_" not in n}


def quantize(model: Any, device: torch.device) -> None:
    """A matrix at a time, so that the device never holds the plain model."""
    if not (names := list(quantizable(model))):
        raise InputError(f"model.quantize: a {model.config.model_type} model has no plain linear layers. Unset it.")
    for name in names:
        model.set_submodule(name, Nf4Linear(model.get_submodule(name), device))
