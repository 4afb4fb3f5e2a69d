"""Fused AdamW on each rank's float32 shards, with the gradient clip folded in."""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw

from orarl.workers.settings import ActorConfig
from orarl.workers.weights.local import Weights, local


class Optimizer:
    """Its moments are kept by the weights' names, so that a checkpoint loads at any world size."""

    def __init__(self, weights: Weights, config: ActorConfig) -> None:
        self.weights, self.config = weights, config
        self.parameters = weights.trainable
        self.exp_avg = {name: torch.zeros_like(p.detach()) for name, p in self.parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(p.detach()) for name, p in self.parameters.items()}
        self.steps = torch.zeros(())

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Apply and clear the gradients; return their norm before clipping. If it is not finite, no rank moves."""
        # A weight that no row used gets a zero gradient, as it does under FSDP2.
        grads = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in self.parameters.values()]
        # Row by row: one float32 sum over a whole embedding loses digits on CPU.
        squares = torch.stack([torch.linalg.vector_norm(g, dim=-1).double().square().sum() for g in grads]).sum()
        norm = math.sqrt(self.weights.reduce(squares.item()))
        if math.isfinite(norm):
            with self.weights.changing():
                self._apply(grads, lr, norm)
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _apply(self, grads: list[torch.Tensor], lr: float, norm: float) -> None:
        device = grads[0].device
        adamw(
            [local(p) for p in self.parameters.values()],
            grads,
            [local(moment) for moment in self.exp_avg.values()],
            [local(moment) for moment in self.exp_avg_sq.values()],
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
        self.steps += 1

    def reset(self) -> None:
        for tensor in (*self.exp_avg.values(), *self.exp_avg_sq.values(), self.steps):
            local(tensor).zero_()

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, so that loading into this dict restores them."""
        return {"exp_avg": self.exp_avg, "exp_avg_sq": self.exp_avg_sq, "steps": self.steps}
