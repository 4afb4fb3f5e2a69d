"""The settings under `reward.`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orarl.options import option, section
from orarl.redaction import exposed_keys
from orarl.runtime.process import allotted_cpus

JUDGE = "judge"  # its name in `reward.function`
MIN_PROCESSES = 2
MAX_PROCESSES = 8  # each holds a copy of all that the reward loads


@dataclass(frozen=True)
class JudgeConfig:
    """The model that `reward.function=judge` asks. Its key, if it needs one, is in the variable JUDGE_API_KEY."""

    url: str | None = option(None, "The base address of an OpenAI-compatible server, which ends in /v1.", free=True)
    model: str | None = option(None, "The judge's name on that server.")
    rubric: str | None = option(None, "What makes a response good, in your words.")
    mode: str = option(
        "score", "Whether the judge scores each response, or ranks a group in one call.", choices=("score", "rank")
    )
    arguments: dict[str, Any] = option({}, "Further fields of each request, such as temperature or max_tokens.")


@dataclass(frozen=True)
class RewardConfig:
    """Which functions score a response, and what happens when one fails."""

    function: Any = option(
        "task", "The reward: task, judge, file.py:function, an import path or model:NAME. A list of them is summed."
    )
    weights: list[float] = option([], "One weight for each function. If empty, each has the weight 1.")
    kwargs: dict[str, Any] = option({}, "Keyword arguments for your functions.")
    verdict: str | None = option(
        None,
        "The function or component that is 1 or more for a right response. If unset, it is the task's verdict, or "
        "else the component accuracy.",
        free=True,
    )
    on_failure: str = option(
        "last",
        "A sample that cannot be scored ranks last, leaves its group (skip), scores 0 (zero) or ends the run (stop).",
        choices=("last", "skip", "zero", "stop"),
        free=True,
    )
    retries: int = option(2, "How often a failed call is tried again.", ge=0, le=5, free=True)
    timeout_s: float = option(30.0, "The time limit of one call. Time in the queue does not count.", gt=0, free=True)
    processes: int | None = option(
        None,
        "The processes for sync rewards. Unset, it is half the cores, from 2 to 8. With 0, they run in the controller "
        "with no time limit.",
        ge=0,
        free=True,
    )
    concurrency: int = option(32, "The most calls of async rewards that are in flight.", ge=1, free=True)
    device: str = option("cpu", "Where a reward model runs, such as cpu or cuda:1.", free=True)
    judge: JudgeConfig = section(JudgeConfig)

    @property
    def process_count(self) -> int:
        """Return `processes`, or its default on this machine."""
        if self.processes is not None:
            return self.processes
        return min(MAX_PROCESSES, max(MIN_PROCESSES, allotted_cpus() // 2))

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that cannot be used."""
        if not self.function:
            yield "reward.function is empty. Use task, or file.py:function."
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            yield f"reward.device={self.device} is no device. Use cpu, cuda or cuda:N."
        for name in exposed_keys(self.kwargs):
            yield (
                f"reward.kwargs.{name} starts as an API key does, and would be saved with the run as you typed it. Put "
                f"it in an environment variable, and pass 'reward.kwargs.{name}=${{oc.env:VARIABLE}}'."
            )
        if self.weights and len(self.weights) != len(self.function):
            yield f"reward.weights={self.weights} must have one weight for each of {len(self.function)} functions."
