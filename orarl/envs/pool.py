"""A rank's pool of environments. Their calls block, so each runs in a thread, and no episode waits for another."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from orarl.envs.agent_function import describe_agent
from orarl.envs.base import EnvFailure, Environment, EnvSpec, EpisodeEnd
from orarl.envs.classes import describe_class
from orarl.envs.openenv import OpenEnvClient, describe_server
from orarl.envs.processes import ForkServer, ProcessEnvironment
from orarl.envs.settings import EnvConfig
from orarl.tools.functions import Result
from orarl.types import Call, EnvReset

T = TypeVar("T")
RESET_WAITS_S = (0.25, 1.0)  # before each retry of a failed reset


def describe(settings: EnvConfig) -> EnvSpec | None:
    """Return the actions of the configured environment and whether it gives a reward, or None if there is none."""
    if settings.factory:
        return describe_class(settings.factory)
    if settings.agent:
        return describe_agent(settings.agent)
    if settings.url:
        return describe_server(settings)
    return None


class EnvPool:
    """Creates environments as episodes need them, and reuses those that did not fail."""

    def __init__(self, settings: EnvConfig) -> None:
        self.settings = settings
        self.threads = ThreadPoolExecutor(settings.concurrency)
        self.fork_server: ForkServer | None = None
        self.environments: set[Environment] = set()  # all that are open, whether in use or idle
        self.idle: list[Environment] = []
        self.closed = False

    def open_session(self) -> "EnvSession":
        """Return a session for one episode. It takes an environment when it is reset."""
        if self.settings.factory and self.fork_server is None:
            self.fork_server = ForkServer(self.settings.factory)
        return EnvSession(self)

    def acquire(self, env_reset: EnvReset) -> Environment:
        """Take an idle environment, or create one."""
        if self.closed:
            raise EnvFailure("the job has ended")
        try:
            return self.idle.pop()  # Several threads get here, so a test for emptiness would be a race.
        except IndexError:
            pass
        environment: Environment
        if self.fork_server:
            environment = ProcessEnvironment(self.fork_server, self.settings.timeout_s)
        else:
            environment = OpenEnvClient(self.settings, env_reset.schemas)
        self.environments.add(environment)
        return environment

    def release(self, environment: Environment) -> None:
        """Keep an environment for a later episode."""
        self.idle.append(environment)

    def discard(self, environment: Environment) -> None:
        """Close an environment that has failed."""
        environment.close()
        self.environments.discard(environment)

    def close(self) -> None:
        """Close every environment, including those in the middle of an episode."""
        self.closed = True
        for environment in list(self.environments):
            environment.close()
        if self.fork_server:
            self.fork_server.close()
        self.threads.shutdown(wait=False, cancel_futures=True)


class EnvSession:
    """One episode's use of an environment. Each method returns a future, which may raise `EnvFailure`."""

    def __init__(self, pool: EnvPool) -> None:
        self.pool = pool
        self.environment: Any = None

    def reset(self, env_reset: EnvReset, seed: int) -> Future[Result]:
        """Start the episode. A failed reset is retried, each time with another instance or connection."""

        def reset_once() -> Result:
            self.environment = self.pool.acquire(env_reset)
            return self.environment.reset(dict(env_reset.row), seed)

        def reset_with_retries() -> Result:
            for wait_s in RESET_WAITS_S:
                try:
                    return reset_once()
                except EnvFailure:
                    self._discard_environment()
                    time.sleep(wait_s)
            return reset_once()

        return self._submit(reset_with_retries)

    def step(self, call: Call) -> Future[Result]:
        """Take an action."""
        return self._submit(lambda: self.environment.step(call))

    def finish(self) -> Future[EpisodeEnd]:
        """End the episode, and give its environment back to the pool."""

        def finish_and_release() -> EpisodeEnd:
            end = self.environment.finish()
            self.pool.release(self.environment)
            return end

        return self._submit(finish_and_release)

    def _submit(self, operation: Callable[[], T]) -> Future[T]:
        def discard_on_failure() -> T:
            try:
                return operation()
            except EnvFailure:
                self._discard_environment()
                raise

        return self.pool.threads.submit(discard_on_failure)

    def _discard_environment(self) -> None:
        if self.environment is not None:
            self.pool.discard(self.environment)
            self.environment = None
