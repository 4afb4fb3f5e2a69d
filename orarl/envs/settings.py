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
    agent: str | None = option(
        None,
        "An agent with a loop of its own, as file.py:function. It is called with record, base_url and api_key, talks "
        "to the model through the OpenAI API, and may return its reward or its final answer.",
    )
    unfinished_reward: Any = option(
        None,
        "The reward of an episode that stops before the OpenEnv server is done: a number, or sum for what its steps "
        "earned. If unset, it is the sum, and a server that gives a negative reward is refused.",
        needs=Feature.ENVIRONMENT,
    )
    timeout_s: float = option(
        60.0,
        "The time limit of a reset, a step, a reward, or an agent's work between two calls.",
        gt=0,
        free=True,
        needs=Feature.ENVIRONMENT,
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
        if self.agent:
            return f"env.agent={self.agent}"
        if self.url:
            return f"env.url={hide(self.url)}"
        return None

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that cannot be used."""
        named = [f"env.{key}" for key in ("factory", "url", "agent") if getattr(self, key)]
        if len(named) > 1:
            yield f"{named[0]} and {named[1]} each name an environment. Unset one."
        if self.url and not self.url.startswith(("http://", "https://", "ws://", "wss://")):
            yield f"{self.name} is no address. Start the server yourself, and write it as http://localhost:8000."
        unfinished = self.unfinished_reward
        is_number = type(unfinished) in (int, float) and math.isfinite(unfinished)
        if not is_number and unfinished not in (None, SUM):
            yield f"env.unfinished_reward={unfinished} is not a number, sum or null."
        if self.agent and unfinished is not None:
            yield f"env.unfinished_reward={unfinished} is for an OpenEnv server. Unset it."
        if self.factory and unfinished is not None:
            yield (
                f"env.unfinished_reward={unfinished} is for an OpenEnv server. Unset it, and let the get_reward of "
                f"{self.name} score an unfinished episode."
            )
