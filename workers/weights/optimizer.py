"""Fused AdamW on each rank's float32 shards, with the gradient clip folded in."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from orarl.workers.settings import ActorConfig
from orarl.workers.weights.local import Weights, local


class Optimizer:
    """Its moments are kept by the weights' names, so that a checkpoint loads at any world size."""

    def __init__(self, weights: Weights, config: ActorConfig, on_host: bool = False) -> None:
        """Moments `on_host` visit the device for their step, a tensor at a time."""
        self.weights, self.config, self.on_host = weights, config, on_host
        self.parameters = weights.trainable
        self.exp_avg, self.exp_avg_sq = (
            {name: self._zeros(p.detach()) for name, p in self.parameters.items()} for _ in range(2)
        )
        self.steps = torch.zeros(())

    def _zeros(self, like: Tensor) -> Tensor:
        return torch.zeros(like.shape, pin_memory=like.is_cuda) if self.on_host else torch.zeros_like(like)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply and clear the gradients; return their norm before clipping. If it is not finite, no rank moves."""
        # A weight that no row used gets a zero gradient, as it does under FSDP2.
        grads = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in self.parameters.values()]
        # Row by row: one float32 sum over a whole embedding loses digits on CPU.
        squares = torch.stack([torch.linalg.vector_norm(g, dim=-1).double().square().sum() for g in grads]).sum()
        norm = math.sqrt(self.weights.reduce(squares.item()) / self.weights.replicas)
        if math.isfinite(norm):
            with self.weights.changing():
                self._apply(grads, lr, norm)
        self.weights.clear_gradients()
        return norm

    def _apply(self, grads: list[Tensor], lr: float, norm: float) -> None:
        masters, *moments = ([*map(local, own.values())] for own in (self.parameters, self.exp_avg, self.exp_avg_sq))
        if self.on_host:
            for master, grad, *own in zip(masters, grads, *moments, strict=True):
                visiting = [moment.to(grad.device, non_blocking=True, copy=True) for moment in own]
                self._adamw([master], [grad], visiting[:1], visiting[1:], lr=lr, norm=norm)
                for moment, new in zip(own, visiting, strict=True):
                    moment.copy_(new)
        else:
            self._adamw(masters, grads, *moments, lr=lr, norm=norm)
        self.steps += 1

    def _adamw(
        self, masters: list[Tensor], grads: list[Tensor], *moments: list[Tensor], lr: float, norm: float
    ) -> None:
        device = grads[0].device
        adamw(
            masters,
            grads,
            moments[0],
            moments[1],
            [],
            list(self.steps.to(device).repeat(len(grads))),
            fused=True,
            grad_scale=torch.tensor(max(1.0, norm / self.config.max_grad_norm), device=device),
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=self.config.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def reset(self) -> None:
        for tensor in (*self.exp_avg.values(), *self.exp_avg_sq.values(), self.steps):
            local(tensor).zero_()

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, so that loading into this dict restores them."""
        return {"exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq, "steps": self.steps}
