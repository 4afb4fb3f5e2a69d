"""Turn a checkpoint into a model or an adapter on the host alone, so that a running job can keep its devices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.workers.weights import lora
from orarl.workers.weights.export import write_model
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import plain_tensors
from orarl.workers.weights.quantized import quantize
from orarl.workers.weights.storage import ACTOR_KEY, as_os_errors, load_tensors


def write_merged(
    tensors: Path,
    files: ModelFiles,
    settings: ModelConfig,
    template_kwargs: Mapping[str, Any],
    folder: Path,
    dtype: str,
    compute: str,
) -> None:
    """Write the checkpoint in `tensors` as a plain transformers model in `dtype`, with any adapter merged.

    `compute` is the dtype that the run computed in, to which 4-bit matrices are dequantized.
    """
    model = load_model(files.folder, settings, "auto" if settings.lora_rank else torch.float32)
    if settings.quantize:
        quantize(model, torch.device("cpu"))
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    trained = {name: parameters[name] for name, parameter in model.named_parameters() if parameter.requires_grad}
    load_tensors({ACTOR_KEY: trained}, tensors, sharded=False)

    export_dtype = getattr(torch, dtype)
    merged = plain_tensors(model, parameters, parameters.__getitem__, compute_dtype=getattr(torch, compute))
    state = {name: tensor.to(export_dtype) for name, tensor in merged}
    with as_os_errors():
        write_model(model, state, files=files, template_kwargs=template_kwargs, folder=folder, dtype=export_dtype)


def write_adapter(tensors: Path, files: ModelFiles, settings: ModelConfig, folder: Path, dtype: str) -> None:
    """Write the adapter of the checkpoint in `tensors`. The base model is read only if some adapters are frozen."""
    model = load_model(files.folder, settings, weights=False)
    parameters = _adapter_parameters(model)
    if not all(parameter.requires_grad for parameter in parameters.values()):
        # A checkpoint lacks frozen adapters, so they are made again as they were at the run's start.
        parameters = _adapter_parameters(load_model(files.folder, settings, "auto"))

    trained = {name: torch.empty(parameter.shape) for name, parameter in parameters.items() if parameter.requires_grad}
    load_tensors({ACTOR_KEY: trained}, tensors, sharded=False)
    export_dtype = getattr(torch, dtype)
    adapter = {name: trained.get(name, parameter.detach()).to(export_dtype) for name, parameter in parameters.items()}
    with as_os_errors():
        lora.save_adapter(model, adapter, folder)


def _adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if lora.is_adapter_tensor(name)}
