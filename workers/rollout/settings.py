"""The settings under `rollout.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orarl.options import option


@dataclass(frozen=True)
class RolloutConfig:
    """How replies are sampled, and by which engine."""

    name: str = option("transformers", "Set by rollout=.", choices=("transformers", "vllm"), free=True)
    n: int = option(8, "Samples per prompt.", ge=1, needs="a method that samples")
    max_new_tokens: int | None = option(
        None, "Token limit of a sample, tool output included; unset is the task's own, or the longest label's.", ge=1
    )
    temperature: float = option(1.0, "Applies to sampling and to every log-prob.", gt=0)
    top_p: float = option(1.0, "Nucleus mass when sampling. The loss is never cut.", gt=0, le=1)
    top_k: int = option(0, "Sample from only this many likeliest tokens, before top_p; 0 or -1 is all.", ge=-1)
    stop: list[str] = option([], "Strings that end a sample. They stay in it.")
    mask_truncated: bool = option(
        False, "Samples that hit the token limit carry no loss.", needs="a method that samples"
    )
    answer_cut: bool = option(False, "End each sample after its first boxed answer.")
    max_batch_rows: int = option(256, "The most samples that a rank decodes at once.", ge=1, free=True)
    tensor_parallel: int = option(1, "vLLM: ranks per engine.", ge=1, free=True)
    gpu_memory_utilization: float | None = option(
        None, "vLLM: its share of each GPU; unset is planned.", gt=0, le=1, free=True, needs="rollout=vllm"
    )
    engine_kwargs: dict[str, Any] = option({}, "vLLM: further arguments to LLM().", free=True)

    @property
    def token_limit(self) -> int:
        """`max_new_tokens`, which is chosen from the records where it was unset."""
        assert self.max_new_tokens is not None
        return self.max_new_tokens

    def problems(self) -> Iterator[str]:
        if self.name != "vllm" and (self.tensor_parallel > 1 or self.engine_kwargs):
            yield "rollout.tensor_parallel and rollout.engine_kwargs need vLLM. Add rollout=vllm."
        if self.name == "vllm" and self.temperature < 0.01:
            yield f"rollout.temperature={self.temperature} is below vLLM's least. Use 0.01 or more."
        if "" in self.stop:
            yield "rollout.stop holds an empty string, which would end every sample at once. Remove it."

    def missing_packages(self) -> list[str]:
        missing = self.name == "vllm" and importlib.util.find_spec("vllm") is None
        return ['rollout=vllm needs vLLM. In the checkout, run: pip install ".[vllm]"'] * missing
