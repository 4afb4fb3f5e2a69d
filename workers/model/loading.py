"""Build a `Policy` from a model folder: LoRA, frozen modules, checkpointing, and the path that the model can take."""

import logging
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from orarl.config.schema import ModelConfig
from orarl.errors import InputError, brief
from orarl.vision import FAMILIES
from orarl.workers.model.block import use_lean_blocks
from orarl.workers.model.linear import use_cpu_linears
from orarl.workers.model.lora import add_adapters
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Policy, SharedPrefixPolicy

logger = logging.getLogger(__name__)

# Models that mix tokens only through plain, sliding-window or Qwen3.5's linear attention, and whose logits are the
# head's output. A test compares each with the padded path; anything else is not assumed to fit.
SHARED_PREFIX_MODELS = frozenset(
    ["gemma", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo2", "phi3"]
    + ["qwen2", "qwen3", "qwen3_5_text", "qwen3_moe", "smollm3", "starcoder2"]
)


def can_share_prefix(config: Any) -> bool:
    text = config.get_text_config()
    unusual = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "auto_map")
    known = text.model_type in SHARED_PREFIX_MODELS or text.model_type in ("qwen2_5_vl_text", "qwen3_vl_text")
    return known and not any(getattr(text, name, None) for name in unusual)


def load_model(folder: str, settings: ModelConfig, *, weights: bool = True, seed: int = 0) -> Any:
    """The model in float32 on the host, or, without `weights`, only its shapes."""
    options = {"dtype": torch.float32, "trust_remote_code": settings.trust_remote_code}
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    family = FAMILIES.get(config.model_type)
    loader = AutoModelForImageTextToText if family else AutoModelForCausalLM
    torch.manual_seed(seed)
    if weights:
        try:
            model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        except Exception as error:  # safetensors, pickle and transformers each have their own
            raise InputError(f"model.path={settings.path} cannot be loaded: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"model.path={settings.path} lacks the weights {missing[:3]}. Use a complete model.")
    else:
        try:
            with torch.device("meta"):
                model = loader.from_config(config, **options)
        except ValueError as error:
            raise InputError(f"model.path={settings.path} cannot be loaded: {brief(str(error), 200)}") from error
    for name in family.tower if family and not settings.train_vision else ():
        model.base_model.get_submodule(name).requires_grad_(False)
    if settings.lora_rank:
        add_adapters(model, settings)
    _freeze(model, settings.freeze)
    return model


def make_policy(model: Any, *, share_prefix: bool = True, checkpointing: bool = False) -> Policy:
    model.eval()  # for good: with dropout, two passes over the same weights would disagree
    use_cpu_linears(model)
    if share_prefix and not can_share_prefix(model.config):
        logger.warning("%s cannot share a prompt between rows, so each row computes its own.", model.config.model_type)
        share_prefix = False
    if share_prefix:
        use_lean_blocks(decoder_layers(model), model.config.get_text_config())
    if checkpointing:  # ours, because transformers' own needs training mode
        for layer in decoder_layers(model):
            layer.forward = partial(_checkpointed, layer.forward)
    return SharedPrefixPolicy(model) if share_prefix else PaddedPolicy(model)


def decoder_layers(model: Any) -> list[nn.Module]:
    """The language model's blocks: the units of checkpointing and of sharding."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return list(next(lists, []))


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind would give right log-probs and wrong gradients: keys and values leave the layer sideways.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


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
