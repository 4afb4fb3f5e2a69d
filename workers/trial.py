"""Compare a backend with `reference` on one small pass, through one random block of each kind that the model has."""

import copy
import logging
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from orarl import versions
from orarl.models import Family, find_family
from orarl.models.settings import ModelConfig
from orarl.runtime.process import release_memory
from orarl.types import Prompt
from orarl.workers.backends.reference import Backend
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import Replies
from orarl.workers.weights.lora import add_adapters
from orarl.workers.weights.quantized import quantize

logger = logging.getLogger(__name__)
VOCABULARY = 1000
LOG_PROBS, GRADIENTS = 0.1, 0.05  # the largest gap, and share, that rounding to bfloat16 explains


def first_that_agrees(
    backends: list[Backend], config: Any, settings: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Backend:
    """The last is taken on trust."""
    family = find_family(config, settings.family)
    for backend, following in pairwise(backends):
        problem = _disagreement(backend, _few_blocks(config, settings, family, device, dtype), family, device)
        release_memory()
        if problem is None:
            return backend
        logger.warning("The backend %s fails its check here (%s). The next is %s.", backend, problem, following)
    return backends[-1]


def _disagreement(backend: Backend, model: Any, family: Family, device: torch.device) -> str | None:
    right = _pass(copy.deepcopy(model), family, Backend(), device)
    try:
        ours = _pass(model, family, backend, device)
    except Exception as error:  # a kernel that this card or this torch lacks, or a compiler that is missing
        return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
    if not (gap := (ours.pop("") - right.pop("")).abs().max().item()) <= LOG_PROBS:
        return f"log-probs are off by {gap:.2g}"
    for name, gradient in right.items():
        if not (gap := (ours[name] - gradient).float().norm().item()) <= GRADIENTS * (size := gradient.float().norm()):
            return f"the gradient of {name} is off by {gap / size:.0%}"
    return None


def _few_blocks(config: Any, settings: ModelConfig, family: Family, device: torch.device, dtype: torch.dtype) -> Any:
    """They keep their real widths, by which kernels are chosen."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    layer_types = getattr(text, "layer_types", None) or ["full_attention"]
    versions.keep_layers(text, [layer_types.index(layer_type) for layer_type in dict.fromkeys(layer_types)])
    text.vocab_size = text.vocab_size_per_layer_input = VOCABULARY
    text.pad_token_id = None
    with torch.random.fork_rng([]), device:
        torch.manual_seed(0)
        loader = AutoModelForImageTextToText if family.vision else AutoModelForCausalLM
        model = loader.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        if settings.lora_rank:
            add_adapters(model, settings)
    if settings.quantize:
        quantize(model, device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _pass(model: Any, family: Family, backend: Backend, device: torch.device) -> dict[str, Tensor]:
    """The log-probs, under an empty name, and each matrix's gradient."""
    policy, generator = make_policy(model, family, backend, checkpointing=True), np.random.default_rng(0)
    policy.device = device
    work = [
        Replies(
            Prompt(generator.integers(1, VOCABULARY, prompt)),
            [generator.integers(1, VOCABULARY, n).tolist() for n in replies],
        )
        for prompt, replies in [(83, (5, 70, 18)), (21, (9, 2))]
    ]
    log_probs = policy.score(work, Distribution(temperature=0.9, banned=(0,))).log_probs
    (log_probs * torch.linspace(-1, 2, len(log_probs), device=device)).mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None and p.ndim == 2}
    return {"": log_probs.detach(), **gradients}
