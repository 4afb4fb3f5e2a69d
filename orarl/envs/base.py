"""What every kind of environment provides."""

from typing import Any, NamedTuple, Protocol

from orarl.tools.functions import Result
from orarl.types import Call


class EnvFailure(Exception):
    """An environment hung, died or could not be reset. Its episode is lost, and the others go on."""


class EnvSpec(NamedTuple):
    """What is known of an environment before any episode."""

    schemas: tuple[dict[str, Any], ...]  # of its actions, as tools
    rewards: bool  # whether the environment itself gives a reward
    writes_prompts: bool = False  # whether it is an agent, which decides all that the model sees


class EpisodeEnd(NamedTuple):
    """How an episode ended."""

    reward: float | None = None
    snapshot: Any = None  # of the environment, for the reward functions that read it
    finished: bool | None = None  # whether an OpenEnv server said that it is done; None for a class


class Environment(Protocol):
    """Serves one episode after another. Each method blocks until it has its result, or raises `EnvFailure`."""

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        """Start an episode from a record's fields, and return the first observation."""

    def step(self, call: Call) -> Result:
        """Take an action, and return the observation."""

    def finish(self) -> EpisodeEnd:
        """End the episode. The environment can then be reset again."""

    def close(self) -> None:
        """Release the process or connection. Another thread may call this during an episode."""
