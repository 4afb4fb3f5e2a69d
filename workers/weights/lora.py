"""LoRA through peft: add adapters, switch them off, merge them into the weights, and save them."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from orarl.errors import InputError
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS
from orarl.models.settings import ModelConfig
from orarl.workers.weights.hub_kernels import import_bitsandbytes_offline

ADAPTER = "default"  # the adapter's name, which is part of its tensors' names in the model but not in its file
FILE_PREFIX = "base_model.model."  # which peft puts before each name in an adapter's file


def add_adapters(model: Any, settings: ModelConfig, vision: bool = False) -> None:
    """Add float32 adapters to the language model's linear layers, in place, and freeze everything else.

    They start from `settings.adapter` if that is set. `vision` says that the model's class also takes images.
    """
    import_bitsandbytes_offline()
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.pytorch_utils import Conv1D

    candidates = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear_layers = {
        name: module
        for name, module in model.named_modules()
        if module in candidates and isinstance(module, nn.Linear | Conv1D)
    }
    targets = _target_layers(list(linear_layers), settings.lora_targets)
    saved = _read_adapter(settings.adapter, linear_layers) if settings.adapter else {}
    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,
        target_modules=_layers_of(saved) if saved else targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear_layers.values()),
        task_type="CAUSAL_LM",
    )
    inject_adapter_in_model(config, model, ADAPTER)
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft has given each adapter the dtype of its layer
            parameter.data = parameter.data.float()
    for name, tensor in saved.items():
        parameter = model.get_parameter(name)
        if parameter.shape != tensor.shape:
            raise InputError(f"{settings.adapter} does not fit {settings.path}: its {name} has another shape.")
        parameter.data.copy_(tensor)

    # These are for the adapter's export.
    config.base_model_name_or_path = settings.path
    config.revision = settings.revision
    if vision:
        config.task_type = None  # AutoPeftModel then loads the class that the adapter was trained on
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}


def _target_layers(names: list[str], targets: list[str]) -> list[str]:
    """Return the layers whose names end in one of the targets, or all of them if there are no targets."""
    for target in targets:
        if not any(name.endswith(f".{target}") for name in names):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise InputError(f"model.lora_targets: {target!r} is not a linear module of this model. Use {choices}.")
    if not targets:
        return names
    suffixes = tuple(f".{target}" for target in targets)
    return [name for name in names if name.endswith(suffixes)]


def _read_adapter(folder: str, linear_layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    """Return a saved adapter's tensors, by their names in the model."""
    tensors = {}
    for name, tensor in load_file(Path(folder) / ADAPTER_TENSORS).items():
        name = re.sub(r"(lora_[AB])\.weight$", rf"\1.{ADAPTER}.weight", name.removeprefix(FILE_PREFIX))
        tensors[name] = tensor
    layers = _layers_of(tensors)
    unknown = [name for name in layers if name not in linear_layers]
    is_in_pairs = len(tensors) == 2 * len(layers)  # each layer has an A and a B
    if unknown or not is_in_pairs:
        raise InputError(
            f"{folder} adapts {(unknown or layers)[0]}, which is no linear layer of this language model, or only half "
            "of it. Name the model that it was trained on, or merge it with peft."
        )
    return tensors


def _layers_of(tensor_names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition(".lora_")[0] for name in tensor_names))


def is_adapter_tensor(name: str) -> bool:
    """Say whether a parameter or a module of this name belongs to an adapter."""
    return ".lora_" in name


def fused_experts(model: nn.Module) -> list[str]:
    """Return the names of the tensors that hold all of a layer's experts. LoRA cannot adapt those."""
    return [name for name, parameter in model.named_parameters() if parameter.dim() == 3 and "expert" in name]


def adapted_layers(model: nn.Module) -> list[Any]:
    """Return the layers that have an adapter."""
    return [module for module in model.modules() if hasattr(module, "lora_A")]


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Run the base model inside, which is the reference policy."""
    # peft's public switch also flips `requires_grad`, which FSDP2 reads from a separate copy of each parameter.
    layers = adapted_layers(model)
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def base_tensors(
    model: nn.Module, names: Iterable[str], fetch: Callable[[str], Tensor], merged: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights under the base model's names, without the adapters' tensors. `fetch` returns each by name.

    With `merged`, an adapted layer's weight is `W + scaling * B @ A`, in float32. The model itself does not change.
    """
    for name in names:
        if is_adapter_tensor(name):
            continue
        tensor = fetch(name)
        if ".base_layer." not in name:
            yield name, tensor
            continue
        layer_name, _, attribute = name.partition(".base_layer.")
        if merged and attribute == "weight":
            layer: Any = model.get_submodule(layer_name)
            lora_b = fetch(f"{layer_name}.lora_B.{ADAPTER}.weight").float()
            lora_a = fetch(f"{layer_name}.lora_A.{ADAPTER}.weight").float()
            delta = lora_b @ lora_a
            if layer.fan_in_fan_out:
                delta = delta.T
            tensor = tensor.float() + layer.scaling[ADAPTER] * delta
        yield f"{layer_name}.{attribute}", tensor


def save_adapter(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Write an adapter in the layout that `PeftModel.from_pretrained` reads."""
    config = model.peft_config[ADAPTER]
    config.save_pretrained(str(folder), auto_mapping_dict=config.auto_mapping)
    renamed = {FILE_PREFIX + name.replace(f".{ADAPTER}.", "."): tensor.contiguous() for name, tensor in tensors.items()}
    save_file(renamed, folder / ADAPTER_TENSORS, metadata={"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG, folder / ADAPTER_TENSORS)  # safetensors ignores the umask
