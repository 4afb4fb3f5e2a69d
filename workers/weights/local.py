"""Weights that one process holds whole. `sharded.py` has the same interface under FSDP2."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orarl.workers.model.policy import Policy
from orarl.workers.weights import lora
from orarl.workers.weights.quantized import Nf4Linear


class Weights:
    """A policy's weights on one device.

    The masters are the tensors that the optimiser and checkpoints see. In float32 they are the model's parameters.
    In bfloat16, each trainable parameter is a rounded copy of a float32 master. The gradients of an update's first few
    backward passes add up in the parameter, and those of a longer update in the master.
    """

    sharded = False
    rank = 0
    replicas = 1  # how many copies of the weights all ranks hold together
    version = 0  # grows whenever the masters begin to change
    _backward_passes = 0  # since the gradients were cleared

    def __init__(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> None:
        self.policy = policy
        self.dtype = dtype
        self.masters: dict[str, Tensor] = {}
        self._rounded_copies: dict[Tensor, Tensor] = {}  # the parameter of each master that is not one itself
        policy.device = device
        for name, parameter in policy.model.named_parameters():
            if dtype != torch.float32 and parameter.requires_grad:
                master = parameter.detach().to(device).requires_grad_()
                self._rounded_copies[master] = parameter
                self.masters[name] = master
            else:
                self.masters[name] = parameter
            parameter.data = parameter.data.to(device, dtype)
        policy.to(device)  # the buffers keep their dtype, so rotary frequencies stay in float32
        policy.backend.prepare_unsharded(policy.model)

    @property
    def trainable(self) -> dict[str, Tensor]:
        """The masters that train, by name."""
        return {name: master for name, master in self.masters.items() if master.requires_grad}

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Wrap any change to the masters in this. Afterwards, the model uses their new values."""
        self.version += 1
        yield
        with torch.no_grad():
            for master, parameter in self._rounded_copies.items():
                parameter.copy_(master)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Keep all weights on this rank inside, so that ranks may make different numbers of forward passes."""
        yield

    def release(self) -> None:
        """Free the gathered weights that a forward pass without a backward pass has left."""

    def reduce(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        """Return a number reduced over all ranks, which must all call this."""
        return value

    def full(self, name: str) -> Tensor:
        """Return a whole master. All ranks must call this."""
        return self.masters[name].detach()

    def named_tensors(self, dtype: torch.dtype | None = None, merged: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield each whole weight under its name in the plain transformers model. All ranks must call this.

        They are in the compute dtype by default. With `merged`, LoRA adapters are added to their layers.
        """
        for name, tensor in plain_tensors(self.policy.model, self.masters, self.full, self.dtype, merged=merged):
            yield name, tensor.to(dtype or self.dtype)

    def adapter(self) -> dict[str, Tensor]:
        """Return the LoRA tensors, whole and on the host. All ranks must call this."""
        return {name: self.full(name).cpu() for name in self.masters if lora.is_adapter_tensor(name)}

    def begin_micro_batch(self, is_last: bool) -> None:
        """Learn whether the next backward pass is the last of its update."""

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor] | None = None) -> None:
        """Run a backward pass, which adds to the weights' gradients."""
        self._backward_passes += 1
        with ExitStack() as hooks:
            if self._backward_passes > self.policy.backend.rounded_backward_passes:
                for master, parameter in self._rounded_copies.items():
                    _move_gradient(master, parameter)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master)))
            torch.autograd.backward(outputs, gradients)

    def gradient(self, name: str) -> Tensor | None:
        """Return a master's gradient, which may be in bfloat16, or None if no row has used that weight."""
        master = self.masters[name]
        if master.grad is None and master in self._rounded_copies:
            return self._rounded_copies[master].grad
        return master.grad

    def clear_gradients(self) -> None:
        """Free all gradients."""
        self._backward_passes = 0
        for master in self.masters.values():
            master.grad = None
        for parameter in self._rounded_copies.values():
            parameter.grad = None


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, detached but sharing its memory. An unsharded tensor is its only shard."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def plain_tensors(
    model: Any, names: Iterable[str], fetch: Callable[[str], Tensor], compute_dtype: torch.dtype, merged: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of the model as it would be without LoRA and quantization.

    `fetch` returns each of the parameters in `names`. The 4-bit matrices follow them, dequantized to `compute_dtype`.
    """
    quantized = {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, Nf4Linear)}

    def fetch_or_dequantize(name: str) -> Tensor:
        if name in quantized:
            return quantized[name].dequantize(compute_dtype)
        return fetch(name)

    return lora.base_tensors(model, [*names, *quantized], fetch_or_dequantize, merged=merged)


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Add a bfloat16 gradient to its master's, so that micro-batches accumulate in float32."""
    if parameter.grad is None:
        return
    if master.grad is None:
        master.grad = parameter.grad.float()
    else:
        master.grad.add_(parameter.grad)
    parameter.grad = None
