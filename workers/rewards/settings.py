"""The settings under `reward.`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orarl.options import option
from orarl.runtime.redaction import exposed_keys


@dataclass(frozen=True)
class RewardConfig:
    """Which functions score a reply, and what happens when one fails."""

    function: Any = option(
        "task", "task, file.py:function, an import path or model:NAME; or a list of them, which is summed."
    )
    weights: list[float] = option([], "One weight per function; empty is 1 each.")
    kwargs: dict[str, Any] = option({}, "Keyword arguments for your functions.")
    verdict: str | None = option(
        None,
        "The function or component that is 1 or more for a right answer; unset is the task's, or accuracy.",
        free=True,
    )
    on_failure: str = option(
        "last",
        "A sample that cannot be scored ranks last, leaves its group (skip), scores 0 (zero) or ends the run (stop).",
        choices=("last", "skip", "zero", "stop"),
        free=True,
    )
    retries: int = option(2, "Further tries of a call that failed.", ge=0, le=5, free=True)
    timeout_s: float = option(30.0, "Time limit of one call, without its time in the queue.", gt=0, free=True)
    processes: int = option(2, "Processes for rewards; 0 runs them in the controller, with no limit.", ge=0, free=True)
    concurrency: int = option(32, "Calls of an async reward in flight at once.", ge=1, free=True)
    device: str = option("cpu", "Where a reward model runs, such as cpu or cuda:1.", free=True)

    def problems(self) -> Iterator[str]:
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
