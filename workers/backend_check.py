"""Choose a backend that works here, by comparing each candidate with `reference` on a small random model."""

import copy
import logging
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from orarl import versions
from orarl.models import Family, find_family
from orarl.models.settings import ModelConfig
from orarl.runtime.heap import release_memory
from orarl.types import Prompt
from orarl.workers.backends.reference import Backend
from orarl.workers.model.building import make_policy
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.weights.lora import add_adapters
from orarl.workers.weights.quantized import quantize

logger = logging.getLogger(__name__)

VOCABULARY = 1000
RESPONSE_LENGTHS_BY_PROMPT_LENGTH = {83: (5, 70, 18), 21: (9, 2)}
# A backend may differ from the reference by this much, or by `ROUNDING_FACTOR` times as much as the reference differs
# from itself in float32. Some models, such as Gemma, amplify rounding far more than others.
ROUNDING_FACTOR = 3
MAX_LOG_PROB_GAP = 0.1
MAX_RELATIVE_GRADIENT_GAP = 0.05


class _TrialResult(NamedTuple):
    """The results of one forward and backward pass."""

    log_probs: Tensor
    gradients: dict[str, Tensor]  # of each weight matrix, by name


def choose_backend(
    backends: list[Backend], config: Any, settings: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Backend:
    """Return the first backend whose log-probs and gradients match the reference's. The last is not checked."""
    family = find_family(config, settings.family)
    for backend, fallback in pairwise(backends):
        model = _build_small_model(config, settings, family, device, dtype)
        problem = _find_disagreement(backend, model, family, device)
        del model
        release_memory()
        if problem is None:
            return backend
        logger.warning("The backend %s fails its check here (%s). The next is %s.", backend, problem, fallback)
    return backends[-1]


def _find_disagreement(backend: Backend, model: Any, family: Family, device: torch.device) -> str | None:
    """Return how the backend differs from the reference, in words, or None if it agrees."""
    expected = _run_trial(copy.deepcopy(model), family, Backend(), device)
    exact = _run_trial(copy.deepcopy(model).float(), family, Backend(), device)
    try:
        actual = _run_trial(model, family, backend, device)
    except Exception as error:  # a kernel that this card or this torch lacks, or a compiler that is missing
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"

    # The comparisons are negated so that NaN fails them.
    gap = (actual.log_probs - expected.log_probs).abs().max().item()
    rounding = (exact.log_probs - expected.log_probs).abs().max().item()
    if not gap <= max(MAX_LOG_PROB_GAP, ROUNDING_FACTOR * rounding):
        return f"log-probs are off by {gap:.2g}"
    for name, gradient in expected.gradients.items():
        gap = (actual.gradients[name] - gradient).norm().item()
        rounding = (exact.gradients[name] - gradient).norm().item()
        norm = gradient.norm().item()
        if not gap <= max(MAX_RELATIVE_GRADIENT_GAP * norm, ROUNDING_FACTOR * rounding):
            return f"the gradient of {name} is off by {gap / (norm or 1):.0%}"
    return None


def _build_small_model(
    config: Any, settings: ModelConfig, family: Family, device: torch.device, dtype: torch.dtype
) -> Any:
    """Build a random model with one layer of each type. Layers keep their real widths, by which kernels are chosen."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"]
    first_of_each_type = [layer_types.index(layer_type) for layer_type in dict.fromkeys(layer_types)]
    versions.keep_layers(text_config, first_of_each_type)
    text_config.vocab_size = VOCABULARY
    text_config.vocab_size_per_layer_input = VOCABULARY
    text_config.pad_token_id = None

    with torch.random.fork_rng([]), device:
        torch.manual_seed(0)
        auto_class = AutoModelForImageTextToText if family.vision else AutoModelForCausalLM
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        if settings.lora_rank:
            add_adapters(model, settings)
    if settings.quantize:
        quantize(model, device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _run_trial(model: Any, family: Family, backend: Backend, device: torch.device) -> _TrialResult:
    policy = make_policy(model, family, backend, checkpointing=True)
    policy.device = device

    generator = np.random.default_rng(0)
    groups = []
    for prompt_length, response_lengths in RESPONSE_LENGTHS_BY_PROMPT_LENGTH.items():
        prompt = Prompt(generator.integers(1, VOCABULARY, prompt_length))
        responses = [generator.integers(1, VOCABULARY, length).tolist() for length in response_lengths]
        groups.append(ResponseGroup(prompt, responses))

    log_probs = policy.score(groups, Distribution(temperature=0.9, banned=(0,))).log_probs
    advantages = torch.linspace(-1, 2, len(log_probs), device=device)
    (log_probs * advantages).mean().backward()

    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and parameter.ndim == 2:
            gradients[name] = parameter.grad.float()
    return _TrialResult(log_probs.detach(), gradients)
