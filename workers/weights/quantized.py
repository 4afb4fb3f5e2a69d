"""`model.quantize=nf4`: hold the blocks' frozen matrices in 4 bits, through bitsandbytes."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from orarl.errors import InputError
from orarl.workers.model.building import decoder_layers
from orarl.workers.weights.hub_kernels import import_bitsandbytes_offline
from orarl.workers.weights.lora import is_adapter_tensor

BLOCK_SIZE = 64  # values that share one float32 scale
BYTES_PER_VALUE = 1 / 2 + 4 / BLOCK_SIZE


class Nf4Linear(nn.Module):
    """A frozen linear layer whose 4-bit matrix is a buffer, so that every rank holds it whole.

    bitsandbytes' `Linear4bit` does not serve. Its matrix is a parameter, which FSDP2 would have to gather. On some
    CPUs it also repacks itself outside training mode, into a form that has no backward pass.
    """

    packed: Tensor  # [values / 2, 1] uint8
    scales: Tensor  # [values / BLOCK_SIZE]

    def __init__(self, linear: nn.Linear, device: torch.device) -> None:
        import_bitsandbytes_offline()
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        weight = linear.weight.detach()
        self.shape = weight.shape
        self.bias = linear.bias
        if weight.is_meta:
            packed = weight.new_empty(math.ceil(weight.numel() / 2), 1, dtype=torch.uint8)
            scales = weight.new_empty(math.ceil(weight.numel() / BLOCK_SIZE), dtype=torch.float32)
        else:
            packed, state = quantize_4bit(weight.to(device), blocksize=BLOCK_SIZE, quant_type="nf4")
            scales = state.absmax
        self.register_buffer("packed", packed, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, self.packed, self._quant_state(x.dtype), bias=self.bias)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the matrix that `forward` multiplies by."""
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed, self._quant_state(dtype))

    def _quant_state(self, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        return QuantState(self.scales, self.shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=dtype)


def quantizable(model: Any) -> dict[str, nn.Linear]:
    """Return the linear layers of the language model's blocks, by name, without their adapters."""
    in_blocks = {module for layer in decoder_layers(model) for module in layer.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module in in_blocks and isinstance(module, nn.Linear) and not is_adapter_tensor(name)
    }


def quantize(model: Any, device: torch.device) -> None:
    """Replace those layers in place. It goes one matrix at a time, so that the device never holds the plain model."""
    names = list(quantizable(model))  # only the names are kept, so that each plain matrix is freed in turn
    if not names:
        raise InputError(f"model.quantize: a {model.config.model_type} model has no plain linear layers. Unset it.")
    for name in names:
        model.set_submodule(name, Nf4Linear(model.get_submodule(name), device))
