"""LoRA through peft: adding adapters, switching them off, and folding them into the weights."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from orarl.errors import InputError
from orarl.models.adapters import CONFIG, TENSORS
from orarl.models.settings import ModelConfig

ADAPTER = "default"


def add_adapters(model: Any, settings: ModelConfig, vision: bool = False) -> None:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = {name: m for name, m in model.named_modules() if m in inside and isinstance(m, nn.Linear | Conv1D)}
    for target in settings.lora_targets:
        if not any(name.endswith(f".{target}") for name in linear):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InputError(f"model.lora_targets: {target!r} is not a linear module of this model. Use {choices}.")
    endings = tuple(f".{target}" for target in settings.lora_targets)
    saved = _saved(settings.adapter, linear) if settings.adapter else {}
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=[*_owners(saved)] or [name for name in linear if not endings or name.endswith(endings)],
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        task_type="CAUSAL_LM",
    )
    inject_adapter_in_model(config, model, ADAPTER)
    for parameter in model.parameters():  # peft gives them the type of their layers
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for name, tensor in saved.items():
        if (parameter := model.get_parameter(name)).shape != tensor.shape:
            raise InputError(f"{settings.adapter} does not fit {settings.path}: its {name} has another shape.")
        parameter.data.copy_(tensor)
    config.base_model_name_or_path, config.revision = settings.path, settings.revision
    if vision:
        config.task_type = None  # AutoPeftModel then loads the class that the adapter was trained on
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}


def _saved(folder: str, linear: dict[str, nn.Module]) -> dict[str, Tensor]:
    """An adapter's tensors, by their names in the model."""
    tensors = {
        re.sub(r"(lora_[AB])\.weight$", rf"\1.{ADAPTER}.weight", name.removeprefix("base_model.model.")): tensor
        for name, tensor in load_file(Path(folder) / TENSORS).items()
    }
    owners = _owners(tensors)
    if strange := [name for name in owners if name not in linear] or [*owners][:1] * (len(tensors) != 2 * len(owners)):
        raise InputError(
            f"{folder} adapts {strange[0]}, which is no linear layer of this language model, or only half of it. "
            "Name the model that it was trained on, or merge it with peft."
        )
    return tensors


def _owners(tensors: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(name.partition(".lora_")[0] for name in tensors)


def fused_experts(model: nn.Module) -> list[str]:
    """The tensors that hold all of a layer's experts."""
    return [name for name, parameter in model.named_parameters() if parameter.dim() == 3 and "expert" in name]


def adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_A")]


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """The base model, which is the reference policy."""
    # peft's public switch also flips requires_grad, which FSDP2 reads from its own copy of each parameter.
    layers = adapted_layers(model)
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def plain(
    model: nn.Module, names: Iterable[str], fetch: Callable[[str], Tensor], merged: bool
) -> Iterator[tuple[str, Tensor]]:
    """The weights under the plain model's names; if `merged`, each with its adapter added exactly once."""
    for name in names:
        if ".lora_" in name:
            continue
        path, adapted, kind = name.partition(".base_layer.")
        tensor = fetch(name)
        if merged and adapted and kind == "weight":
            layer: Any = model.get_submodule(path)
            delta = fetch(f"{path}.lora_B.{ADAPTER}.weight").float() @ fetch(f"{path}.lora_A.{ADAPTER}.weight").float()
            tensor = tensor.float() + layer.scaling[ADAPTER] * (delta.T if layer.fan_in_fan_out else delta)
        yield (f"{path}.{kind}" if adapted else name), tensor


def save_adapter(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """In peft's layout, which `PeftModel.from_pretrained` reads."""
    config = model.peft_config[ADAPTER]
    config.save_pretrained(str(folder), auto_mapping_dict=config.auto_mapping)
    named = {f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}": t.contiguous() for name, t in tensors.items()}
    save_file(named, folder / TENSORS, metadata={"format": "pt"})
    shutil.copymode(folder / CONFIG, folder / TENSORS)  # safetensors ignores the umask
