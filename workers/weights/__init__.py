"""The one owner of a model's weights: how they are loaded, in which type they are held, and how they leave."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orarl.models.settings import ModelConfig
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.model.policy import Policy
from orarl.workers.weights.export import check_exportable
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import Weights
from orarl.workers.weights.quantized import quantize
from orarl.workers.weights.sharded import ShardedWeights

__all__ = ["ShardedWeights", "Weights", "load_weights"]


def load_weights(
    folder: str,
    settings: ModelConfig,
    make_policy: Callable[[Any], Policy],
    *,
    trainable: bool,
    seed: int = 0,
    shards: int = 0,
    cpu_offload: bool = False,
) -> Weights:
    """What trains has float32 masters, and the rest is held once, in the compute type. With `shards`, under FSDP2."""
    device, dtype = choose_device(), compute_dtype(settings.dtype)
    read = "auto" if settings.quantize else torch.float32 if trainable and not settings.lora_rank else dtype
    model = load_model(folder, settings, read, weights=not shards or dist.get_rank() == 0, seed=seed)
    if trainable and not next(model.parameters()).is_meta:
        check_exportable(model, folder)
    if settings.quantize:
        quantize(model, device)
    if not trainable:
        model.requires_grad_(False)
    policy = make_policy(model)
    return ShardedWeights(policy, device, dtype, shards, cpu_offload) if shards else Weights(policy, device, dtype)
