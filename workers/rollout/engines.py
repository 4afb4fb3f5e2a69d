"""The engines, by the names that `rollout=` takes, and the rule of `rollout=auto`."""

import importlib.util
import logging
from typing import Any

import torch

from orarl.errors import InputError
from orarl.workers.memory.estimate import Workload
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.rollout.interface import Engine
from orarl.workers.rollout.settings import VLLM_MIN_TEMPERATURE, RolloutConfig
from orarl.workers.rollout.transformers_engine import TransformersEngine
from orarl.workers.rollout.vllm_engine import VllmEngine

logger = logging.getLogger(__name__)

ENGINES: dict[str, type[Engine]] = {"transformers": TransformersEngine, "vllm": VllmEngine}

# These three are estimates, and have not been timed on a GPU.
MIN_RESPONSE_TOKENS = 128  # below this, the prefill that our engine keeps for the update is worth more
MIN_JOB_TOKENS = 500_000  # which repay the minute that vLLM takes to start
MIN_VLLM_ROWS = 32  # with a cache for fewer, it is no faster


def would_vllm_pay(settings: RolloutConfig, workload: Workload, model_config: Any, dtype: torch.dtype) -> bool:
    """Tell whether `rollout=auto` should take vLLM, if there is room for it."""
    is_installed = importlib.util.find_spec("vllm") is not None
    if not (is_installed and torch.cuda.is_available() and dtype == torch.bfloat16):
        return False
    _, response_tokens = workload.longest_sampled
    is_long = response_tokens >= MIN_RESPONSE_TOKENS and workload.responses * response_tokens >= MIN_JOB_TOKENS
    if not is_long or settings.temperature < VLLM_MIN_TEMPERATURE:
        return False
    try:
        VllmEngine.check(model_config, "bfloat16")
    except InputError as error:
        logger.info("rollout=auto leaves vLLM out. %s", error)
        return False
    return VllmEngine.knows(model_config)


def has_room_for_vllm(with_vllm: MemoryPlan, without: MemoryPlan | None) -> bool:
    """Tell whether vLLM gets a cache of a useful size, and pushes nothing of the trainer's to the host."""
    estimate = with_vllm.estimate
    if estimate.offload and without is not None and not without.estimate.offload:
        return False
    return estimate.vllm_bytes(MIN_VLLM_ROWS) <= with_vllm.vllm_share * with_vllm.hardware.total
