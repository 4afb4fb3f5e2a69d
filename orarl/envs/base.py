"""What every environment provides."""

from typing import Any, NamedTuple, Protocol

from orarl.tools.functions import Result
from orarl.types import Call


class Broken(Exception):
    """An environment hung, died or could not be reset. That costs its episode, and no other."""


class Described(NamedTuple):
    """What is known of an environment before any episode."""

    schemas: tuple[dict[str, Any], ...]  # of its actions, as tools
    rewards: bool  # whether it gives a reward of its own


class Final(NamedTuple):
    """How an episode ended."""

    reward: float | None = None
    snapshot: Any = None  # for reward functions that read the environment
    finished: bool | None = None  # whether a server said that it is done; None where the reward is given at the end


class Environment(Protocol):
    """It serves one episode after another. Each method waits for its answer, or raises `Broken`."""

    def reset(self, row: dict[str, Any], seed: int) -> Result: ...
    def step(self, call: Call) -> Result: ...
    def finish(self) -> Final: ...
    def close(self) -> None: ...
