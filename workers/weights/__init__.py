"""A model's weights: how they are loaded, held, sharded, optimised, saved and sent to other ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orarl.models.settings import ModelConfig
from orarl.workers.backends.device import choose_device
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
    dtype: torch.dtype,
    trainable: bool,
    seed: int = 0,
    shards: int = 0,
    cpu_offload: bool = False,
) -> Weights:
    """Load a model onto this rank's device. With `shards`, FSDP2 splits it over that many ranks.

    Weights that train get float32 masters. All others are held once, in the compute dtype.
    """
    device = choose_device()
    load_dtype: torch.dtype | str
    if settings.quantize:
        load_dtype = "auto"  # quantize the stored values, without rounding them first
    elif trainable and not settings.lora_rank:
        load_dtype = torch.float32
    else:
        load_dtype = dtype

    reads_values = not shards or dist.get_rank() == 0  # the other ranks receive their shards from rank 0
    model = load_model(folder, settings, load_dtype, weights=reads_values, seed=seed)
    if trainable and not next(model.parameters()).is_meta:
        check_exportable(model, folder)
    if settings.quantize:
        quantize(model, device)
    if not trainable:
        model.requires_grad_(False)

    policy = make_policy(model)
    if shards:
        return ShardedWeights(policy, device, dtype, shards=shards, cpu_offload=cpu_offload)
    return Weights(policy, device, dtype)
