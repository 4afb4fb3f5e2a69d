"""The settings under `env.`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orarl.options import Feature, option
from orarl.redaction import hide

REWARD = "env"  # the name of the environment's reward in `reward.function`
SUM = "sum"  # the value of `env.unfinished_reward` with which an episode keeps what its steps earned


@dataclass(frozen=True)
class EnvConfig:
    """Where episodes are played. Their limits on turns and tokens are under `tools.`."""

    factory: str | None = option(None, "An environment's class, as file.py:Class. It is TRL's environment_factory.")
    url: str | None = option(None, "The address of an OpenEnv server.", free=True)
    unfinished_reward: Any = option(
        None,
        "The reward of an episode that stops before the OpenEnv server is done: a number, or sum for what its steps "
        "earned. If unset, it is the sum, and a server that gives a negative reward is refused.",
        needs=Feature.ENVIRONMENT,
    )
    timeout_s: float = option(
        60.0, "The time limit of a reset, a step or a reward.", gt=0, free=True, needs=Feature.ENVIRONMENT
    )
    concurrency: int = option(
        64,
        "The most episodes that a rank plays at once. Each has a process or a connection.",
        ge=1,
        free=True,
        needs=Feature.ENVIRONMENT,
    )

    @property
    def name(self) -> str | None:
        """Return the setting that names the environment, for messages. It is None if there is no environment."""
        if self.factory:
            return f"env.factory={self.factory}"
        if self.url:
            return f"env.url={hide(self.url)}"
        return None

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that cannot be used."""
        if self.factory and self.url:
            yield "env.factory and env.url each name an environment. Unset one."
        if self.url and not self.url.startswith(("http://", "https://", "ws://", "wss://")):
            yield f"{self.name} is no address. Start the server yourself, and write it as http://localhost:8000."
        unfinished = self.unfinished_reward
        is_number = type(unfinished) in (int, float) and math.isfinite(unfinished)
        if not is_number and unfinished not in (None, SUM):
            yield f"env.unfinished_reward={unfinished} is not a number, sum or null."
        if self.factory and unfinished is not None:
            yield (
                f"env.unfinished_reward={unfinished} is for an OpenEnv server. Unset it, and let the get_reward of "
                f"{self.name} score an unfinished episode."
            )
