"""Read a model folder, and say which of its weights train: adapters, and all but the frozen modules."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL_LM
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as IMAGE_TEXT_TO_TEXT
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from orarl.errors import InputError, brief
from orarl.models import find_family
from orarl.models.settings import ModelConfig
from orarl.workers.weights.lora import add_adapters


def load_model(
    folder: str, settings: ModelConfig, dtype: torch.dtype | str = torch.float32, *, weights: bool = True, seed: int = 0
) -> Any:
    """The model on the host, or, without `weights`, only its shapes. The type `auto` is that of its files."""
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    vision = find_family(config, settings.family).vision
    # A vision model that we cannot give media to still trains on text.
    whole = vision is not None or (type(config) in IMAGE_TEXT_TO_TEXT and type(config) not in CAUSAL_LM)
    loader = AutoModelForImageTextToText if whole else AutoModelForCausalLM
    torch.manual_seed(seed)
    if weights:
        try:
            # By default transformers may download kernels from the Hub, and those that it picks for inference have no
            # backward pass.
            model, report = loader.from_pretrained(folder, output_loading_info=True, use_kernels=False, **options)
        except Exception as error:  # safetensors, pickle and transformers each have their own
            raise InputError(f"model.path={settings.path} cannot be loaded: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.path={settings.path} lacks the weights {missing[:3]}. Use a complete model.")
    else:
        try:
            with torch.device("meta"):
                model = loader.from_config(config, **options | ({"dtype": torch.float32} if dtype == "auto" else {}))
        except ValueError as error:
            raise InputError(f"model.path={settings.path} cannot be loaded: {brief(str(error), 200)}") from error
    if model.get_output_embeddings() is None:
        raise InputError(
            f"model.path={settings.path} has no language-model head that we can find. Use a causal language model."
        )
    for name in vision.tower if vision and not settings.train_vision else ():
        model.base_model.get_submodule(name).requires_grad_(False)
    if settings.lora_rank:
        add_adapters(model, settings, whole)
    _freeze(model, settings.freeze)
    return model


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            raise InputError(f"model.freeze: {pattern!r} matches no module. Names look like {named[1][0]}.")
        for parameter in matches:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for _, parameter in named):
        raise InputError(f"model.freeze={patterns} leaves nothing to train. Freeze less.")
