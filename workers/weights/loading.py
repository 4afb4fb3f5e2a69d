"""Load a model from its folder, add its LoRA adapters, and freeze what does not train."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from orarl.errors import InputError, brief
from orarl.models import find_family
from orarl.models.settings import ModelConfig
from orarl.workers.weights.lora import add_adapters


def load_model(
    folder: str, settings: ModelConfig, dtype: torch.dtype | str = torch.float32, *, weights: bool = True, seed: int = 0
) -> Any:
    """Return the model on the host or, without `weights`, on the meta device. The dtype "auto" is that of its files."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    vision = find_family(config, settings.family).vision
    # A vision model that we cannot give media to still trains on text, but may have no text-only class.
    has_only_vision_class = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    is_multimodal = vision is not None or has_only_vision_class
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM

    torch.manual_seed(seed)  # for the adapters' initial values
    if weights:
        model = _from_pretrained(auto_class, folder, settings, dtype)
    else:
        model = _on_meta_device(auto_class, config, settings, dtype)
    if model.get_output_embeddings() is None:
        raise InputError(
            f"model.path={settings.path} has no language-model head that we can find. Use a causal language model."
        )

    if vision is not None and not settings.train_vision:
        for name in vision.tower:
            model.base_model.get_submodule(name).requires_grad_(False)
    if settings.lora_rank:
        add_adapters(model, settings, vision=is_multimodal)
    _freeze(model, settings.freeze)
    return model


def _from_pretrained(auto_class: Any, folder: str, settings: ModelConfig, dtype: torch.dtype | str) -> Any:
    try:
        model, report = auto_class.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            use_kernels=False,  # transformers may download kernels from the Hub, and some have no backward pass
        )
    except Exception as error:  # safetensors, pickle and transformers each raise different types
        raise InputError(f"model.path={settings.path} cannot be loaded: {error}") from error
    missing = sorted(report["missing_keys"])
    if missing:
        raise InputError(f"model.path={settings.path} lacks the weights {missing[:3]}. Use a complete model.")
    return model


def _on_meta_device(auto_class: Any, config: Any, settings: ModelConfig, dtype: torch.dtype | str) -> Any:
    if dtype == "auto":  # no file is read, so there is no stored dtype to follow
        dtype = torch.float32
    try:
        with torch.device("meta"):
            return auto_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        raise InputError(f"model.path={settings.path} cannot be loaded: {brief(str(error), 200)}") from error


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    """Freeze the modules that match these patterns. A pattern matches whole parts of a name, anywhere in it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [name for name in parameters if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            example = list(parameters)[1]  # the first is the embedding, which does not show a layer's names
            raise InputError(f"model.freeze: {pattern!r} matches no module. Names look like {example}.")
        for name in matches:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError(f"model.freeze={patterns} leaves nothing to train. Freeze less.")
