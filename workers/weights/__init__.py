"""The one owner of a model's weights: how they are loaded, in which type they are held, and how they leave."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orarl.models.settings import ModelConfig
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.model.policy import Policy
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import Weights
from orarl.workers.weights.sharded import ShardedWeights

__all__ = ["ShardedWeights", "Weights", "load_weights"]


def load_weights(
    folder: str,
    settings: ModelConfig,
    make_policy: Callable[[Any], Policy],
    *,
    trainable: bool,
    seed: int = 0,
    sharded: bool = False,
    cpu_offload: bool = False,
) -> Weights:
    """What trains has float32 masters. In one process, a model that does not train is read in the compute type."""
    device, dtype = choose_device(), compute_dtype(settings.dtype)
    stored = torch.float32 if trainable or sharded else dtype
    model = load_model(folder, settings, stored, weights=not sharded or dist.get_rank() == 0, seed=seed)
    if not trainable:
        model.requires_grad_(False)
    policy = make_policy(model)
    return ShardedWeights(policy, device, dtype, cpu_offload) if sharded else Weights(policy, device, dtype)
