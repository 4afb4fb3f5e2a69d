"""The settings under `env.`."""

from collections.abc import Iterator
from dataclasses import dataclass

from orarl.options import option
from orarl.runtime.redaction import hide

REWARD = "env"  # the name of an environment's own reward, among the reward functions


@dataclass(frozen=True)
class EnvConfig:
    """Where episodes are played. Their limits on turns and tokens are under `tools.`."""

    factory: str | None = option(None, "file.py:Class of an environment, as TRL's environment_factory takes it.")
    url: str | None = option(None, "The address of an OpenEnv server.", free=True)
    timeout_s: float = option(
        60.0, "Time limit of a reset, a step or a reward.", gt=0, free=True, needs="an environment"
    )
    concurrency: int = option(
        64, "Episodes under way per rank, each with a process or a connection.", ge=1, free=True, needs="an environment"
    )

    @property
    def name(self) -> str | None:
        """For messages; None if there is no environment."""
        return f"env.factory={self.factory}" if self.factory else self.url and f"env.url={hide(self.url)}"

    def problems(self) -> Iterator[str]:
        if self.factory and self.url:
            yield "env.factory and env.url each name an environment. Unset one."
        if self.url and not self.url.startswith(("http://", "https://", "ws://", "wss://")):
            yield f"{self.name} is no address. Start the server yourself, and write it as http://localhost:8000."
