"""Weights that one process holds whole."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orarl.workers.model.policy import Policy
from orarl.workers.weights import lora
from orarl.workers.weights.quantized import Nf4Linear


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Weights:
    """One process. In bfloat16 the model holds a rounded copy, and the trainable weights have masters beside it."""

    sharded, rank, replicas = False, 0, 1
    version = 0  # grows whenever the masters begin to change

    def __init__(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> None:
        self.policy, self.dtype = policy, dtype
        policy.device = device
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, parameter in policy.model.named_parameters():
            self.masters[name] = parameter
            if dtype != torch.float32 and parameter.requires_grad:
                self.masters[name] = master = parameter.detach().to(device).requires_grad_()
                self._copies.append((parameter, master))
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            parameter.data = parameter.data.to(device, dtype)  # not the buffers: rotary frequencies stay float32
        policy.to(device)
        policy.backend.prepare_unsharded(policy.model)

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: master for name, master in self.masters.items() if master.requires_grad}

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The masters change inside. Afterwards the model uses their new values."""
        self.version += 1
        yield
        with torch.no_grad():
            for parameter, master in self._copies:
                parameter.copy_(master)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside, passes make no collective call, so ranks may make different numbers of them."""
        yield

    def release(self) -> None:
        """Drop what a pass without backward left gathered."""

    def reduce(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        return value

    def full(self, name: str) -> Tensor:
        return self.masters[name].detach()

    def named_tensors(self, dtype: torch.dtype | None = None, merged: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The plain model's weights, a whole tensor at a time, by default in the compute type. All ranks take part."""
        for name, tensor in plain_tensors(self.policy.model, self.masters, self.full, self.dtype, merged):
            yield name, tensor.to(dtype or self.dtype)

    def adapter(self) -> dict[str, Tensor]:
        """On the host. All ranks take part."""
        return {name: self.full(name).cpu() for name in self.masters if ".lora_" in name}

    def clear_gradients(self) -> None:
        for tensor in (*self.masters.values(), *(parameter for parameter, _ in self._copies)):
            tensor.grad = None


def plain_tensors(
    model: Any, names: Iterable[str], full: Callable[[str], Tensor], compute: torch.dtype, merged: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """The parameters of these names, and the 4-bit matrices as they are in the type `compute`."""
    packed = {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, Nf4Linear)}

    def fetch(name: str) -> Tensor:
        return packed[name].unpacked(compute) if name in packed else full(name)

    return lora.plain(model, [*names, *packed], fetch, merged)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
