"""Turn a checkpoint into a model or an adapter on the host alone, so that a run can keep its devices."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.workers.weights import lora
from orarl.workers.weights.export import write_model
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import plain_tensors
from orarl.workers.weights.quantized import quantize
from orarl.workers.weights.storage import load_tensors, system_errors


def write_merged(
    tensors: Path,
    files: ModelFiles,
    settings: ModelConfig,
    template_kwargs: Mapping[str, Any],
    folder: Path,
    dtype: str,
    compute: str,
) -> None:
    """`compute` is the type that the run computed in."""
    model = load_model(files.folder, settings, "auto" if settings.lora_rank else torch.float32)
    if settings.quantize:
        quantize(model, torch.device("cpu"))
    own = {name: parameter.detach() for name, parameter in model.named_parameters()}
    trained = {name: own[name] for name, parameter in model.named_parameters() if parameter.requires_grad}
    load_tensors({"model": trained}, tensors, sharded=False)
    plain = plain_tensors(model, own, own.__getitem__, getattr(torch, compute))
    state = {name: tensor.to(getattr(torch, dtype)) for name, tensor in plain}
    with system_errors():
        write_model(model, state, files, template_kwargs, folder, getattr(torch, dtype))


def write_adapter(tensors: Path, files: ModelFiles, settings: ModelConfig, folder: Path, dtype: str) -> None:
    """The base model's weights are not read."""
    model = load_model(files.folder, settings, weights=False)
    named = {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}
    if not all(parameter.requires_grad for parameter in named.values()):  # frozen ones are as they were made
        named = {n: p for n, p in load_model(files.folder, settings, "auto").named_parameters() if n in named}
    adapter = {name: torch.empty(p.shape) if p.requires_grad else p.detach() for name, p in named.items()}
    load_tensors({"model": {n: adapter[n] for n, p in named.items() if p.requires_grad}}, tensors, sharded=False)
    with system_errors():
        lora.save_adapter(model, {name: tensor.to(getattr(torch, dtype)) for name, tensor in adapter.items()}, folder)
