"""The settings under `rollout.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orarl.options import Feature, option

VLLM_MIN_TEMPERATURE = 0.01
MAX_STALENESS = 64


@dataclass(frozen=True)
class RolloutConfig:
    """How responses are sampled, and by which engine."""

    name: str = option(
        "auto",
        "The engine. Set it with rollout=. auto takes vLLM on a GPU where it is installed, fits and pays.",
        choices=("auto", "transformers", "vllm"),
        free=True,
    )
    n: int = option(8, "The samples per prompt.", ge=1, needs=Feature.SAMPLING_METHOD)
    max_new_tokens: int | None = option(
        None,
        "The token limit of a sample, including tool output. If unset, it is the task's, or fits the longest label.",
        ge=1,
    )
    temperature: float = option(1.0, "The temperature of sampling, and of every log-prob.", gt=0)
    top_p: float = option(1.0, "The mass of nucleus sampling. The loss always uses all tokens.", gt=0, le=1)
    top_k: int = option(0, "Sample from only this many likeliest tokens, before top_p. 0 or -1 keeps all.", ge=-1)
    stop: list[str] = option([], "Strings that end a sample. They stay in it.")
    mask_truncated: bool = option(
        False, "Samples that hit the token limit carry no loss.", needs=Feature.SAMPLING_METHOD
    )
    answer_cut: bool = option(False, "End each sample after its first boxed answer.")
    max_staleness: int | None = option(
        None,
        "How many steps old a sampled token may be. 0 is on-policy. With more, a long response is paused and goes on "
        "after the update. Unset, it is 0, or 1 with workers.sampler_ranks.",
        ge=0,
        le=MAX_STALENESS,
        needs=Feature.SAMPLING_METHOD,
    )
    max_batch_rows: int = option(
        256, "The most samples that a rank decodes at once, which bounds its KV cache.", ge=1, free=True
    )
    tensor_parallel: int = option(1, "The ranks per vLLM engine.", ge=1, free=True)
    gpu_memory_utilization: float | None = option(
        None,
        "vLLM's share of each GPU, for its weights and KV cache. If unset, it is planned.",
        gt=0,
        le=1,
        free=True,
        needs=Feature.VLLM,
    )
    engine_kwargs: dict[str, Any] = option({}, "Further arguments to vLLM's LLM().", free=True)

    @property
    def token_limit(self) -> int:
        """Return `max_new_tokens`, once it has been set or chosen from the records."""
        assert self.max_new_tokens is not None
        return self.max_new_tokens

    @property
    def engine(self) -> str:
        """Return `name`, or vllm where that is auto and another setting asks for vLLM."""
        asks_for_vllm = self.tensor_parallel > 1 or self.engine_kwargs
        return "vllm" if self.name == "auto" and asks_for_vllm else self.name

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that cannot be used."""
        if self.engine != "vllm" and (self.tensor_parallel > 1 or self.engine_kwargs):
            yield "rollout.tensor_parallel and rollout.engine_kwargs need vLLM. Add rollout=vllm."
        if self.engine == "vllm" and self.temperature < VLLM_MIN_TEMPERATURE:
            yield f"rollout.temperature={self.temperature} is below vLLM's least. Use {VLLM_MIN_TEMPERATURE} or more."
        if "" in self.stop:
            yield "rollout.stop holds an empty string, which would end every sample at once. Remove it."

    def missing_packages(self) -> list[str]:
        """Return a message for each package that these settings need, and that is not installed."""
        if self.engine == "vllm" and importlib.util.find_spec("vllm") is None:
            return ['rollout=vllm needs vLLM. In the checkout, run: pip install ".[vllm]"']
        return []
