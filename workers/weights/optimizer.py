"""Fused AdamW on each rank's float32 shards, with gradient clipping folded into the same kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from orarl.workers.settings import ActorConfig
from orarl.workers.weights.local import Weights, local_shard
from orarl.workers.weights.loss_scale import LossScale

ADAM_EPSILON = 1e-8
PIECE_VALUES = 2**20  # of a bfloat16 gradient that is turned into float32 at a time, which then stays in the cache


class _Shard(NamedTuple):
    """This rank's part of one weight, with its gradient and its two moments."""

    master: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _in_pieces(shard: _Shard) -> list[_Shard]:
    """Split a shard whose gradient is in bfloat16, so that no float32 copy of all of that is made."""
    if shard.grad.dtype == torch.float32:
        return [shard]
    pieces = math.ceil(shard.grad.numel() / PIECE_VALUES)
    return [_Shard._make(parts) for parts in zip(*(tensor.chunk(pieces) for tensor in shard), strict=True)]


class Optimizer:
    """AdamW whose moments are keyed by the weights' names, so that a checkpoint loads at any world size."""

    def __init__(self, weights: Weights, config: ActorConfig, on_host: bool = False) -> None:
        """With `on_host`, the moments stay in host memory, and go to the device one at a time for their step."""
        self.weights = weights
        self.config = config
        self.on_host = on_host
        self.parameters = weights.trainable
        self.exp_avg = {name: self._new_moment(parameter) for name, parameter in self.parameters.items()}
        self.exp_avg_sq = {name: self._new_moment(parameter) for name, parameter in self.parameters.items()}
        self.steps = torch.zeros(())
        self.loss_scale = LossScale(weights.dtype)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply the gradients and clear them. Return their norm before clipping; if it is not finite, nothing moves."""
        shards = [piece for name in self.parameters for piece in _in_pieces(self._shard(name))]
        grad_norm = self._grad_norm(shards) / self.loss_scale.value
        if math.isfinite(grad_norm):
            # The kernel divides the gradients by this.
            grad_scale = self.loss_scale.value * max(1.0, grad_norm / self.config.max_grad_norm)
            with self.weights.changing():
                if self.on_host:
                    for shard in shards:
                        self._adamw_from_host(shard, lr, grad_scale)
                elif any(shard.grad.dtype != torch.float32 for shard in shards):
                    for shard in shards:
                        self._adamw([shard], lr, grad_scale)
                else:
                    self._adamw(shards, lr, grad_scale)
                self.steps += 1
        self.loss_scale.update(overflowed=not math.isfinite(grad_norm))
        self.weights.clear_gradients()
        return grad_norm

    def reset(self) -> None:
        """Zero the moments and the count of steps."""
        for name in self.parameters:
            local_shard(self.exp_avg[name]).zero_()
            local_shard(self.exp_avg_sq[name]).zero_()
        self.steps.zero_()

    def state_dict(self) -> dict[str, Any]:
        """Return the live tensors, not copies, so that loading into this dict restores the optimiser."""
        return {"exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq, "steps": self.steps}

    def _new_moment(self, parameter: Tensor) -> Tensor:
        if self.on_host:
            return torch.zeros(parameter.shape, pin_memory=parameter.is_cuda)
        return torch.zeros_like(parameter.detach())

    def _shard(self, name: str) -> _Shard:
        master = local_shard(self.parameters[name])
        gradient = self.weights.gradient(name)
        # A weight that no row used gets a zero gradient, as it does under FSDP2.
        grad = torch.zeros_like(master) if gradient is None else local_shard(gradient)
        return _Shard(master, grad, local_shard(self.exp_avg[name]), local_shard(self.exp_avg_sq[name]))

    def _grad_norm(self, shards: list[_Shard]) -> float:
        """Return the norm of the whole gradient, over all ranks."""
        # Each row's norm is taken first, because one float32 sum over a whole embedding loses digits on CPU.
        squares = [torch.linalg.vector_norm(shard.grad.float(), dim=-1).double().square().sum() for shard in shards]
        total = self.weights.reduce(torch.stack(squares).sum().item())
        return math.sqrt(total / self.weights.replicas)

    def _adamw_from_host(self, shard: _Shard, lr: float, grad_scale: float) -> None:
        device = shard.grad.device
        on_device = shard._replace(
            exp_avg=shard.exp_avg.to(device, non_blocking=True, copy=True),
            exp_avg_sq=shard.exp_avg_sq.to(device, non_blocking=True, copy=True),
        )
        self._adamw([on_device], lr, grad_scale)
        shard.exp_avg.copy_(on_device.exp_avg)
        shard.exp_avg_sq.copy_(on_device.exp_avg_sq)

    def _adamw(self, shards: list[_Shard], lr: float, grad_scale: float) -> None:
        device = shards[0].grad.device
        beta1, beta2 = self.config.betas
        steps = torch.full((len(shards),), self.steps.item(), device=device)  # the kernel increments each
        adamw(
            params=[shard.master for shard in shards],
            grads=[shard.grad.float() for shard in shards],
            exp_avgs=[shard.exp_avg for shard in shards],
            exp_avg_sqs=[shard.exp_avg_sq for shard in shards],
            max_exp_avg_sqs=[],
            state_steps=list(steps),
            fused=True,
            grad_scale=torch.full((), grad_scale, device=device),
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=lr,
            weight_decay=self.config.weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )
