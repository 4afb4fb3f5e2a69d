"""A rank's environments. Each waits in a thread of its own, so that no episode waits for another."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from orarl.envs import classes, openenv
from orarl.envs.base import Broken, Described, Environment, Final
from orarl.envs.processes import Forked, Forker
from orarl.envs.settings import EnvConfig
from orarl.tools.functions import Result
from orarl.types import Call, EnvReset

RESET_WAITS_S = 0.25, 1.0  # before each further try of a reset that failed


def describe(settings: EnvConfig) -> Described | None:
    return (
        classes.describe(settings.factory) if settings.factory else openenv.describe(settings) if settings.url else None
    )


class Environments:
    """They are made when first needed, and used again unless they broke."""

    def __init__(self, settings: EnvConfig) -> None:
        self.settings, self.threads = settings, ThreadPoolExecutor(settings.concurrency)
        self.forker: Forker | None = None
        self.idle: list[Environment] = []
        self.all: set[Environment] = set()
        self.closed = False

    def session(self) -> "Session":
        if self.settings.factory and self.forker is None:
            self.forker = Forker(self.settings.factory)
        return Session(self)

    def take(self, scene: EnvReset) -> Environment:
        if self.closed:
            raise Broken("the job has ended")
        try:
            return self.idle.pop()
        except IndexError:
            forker, settings = self.forker, self.settings
            self.all.add(
                new := Forked(forker, settings.timeout_s) if forker else openenv.Remote(settings, scene.schemas)
            )
            return new

    def close(self) -> None:
        self.closed = True
        for environment in list(self.all):
            environment.close()
        if self.forker:
            self.forker.close()
        self.threads.shutdown(wait=False, cancel_futures=True)


class Session:
    """One episode's hold on an environment. A future may raise `Broken`."""

    def __init__(self, pool: Environments) -> None:
        self.pool = pool
        self.environment: Any = None

    def reset(self, scene: EnvReset, seed: int) -> Future[Result]:
        """Start the episode. A reset that fails is tried again, each time in another instance or connection."""

        def try_once() -> Result:
            self.environment = self.pool.take(scene)
            return self.environment.reset(dict(scene.row), seed)

        def keep_trying() -> Result:
            for wait_s in RESET_WAITS_S:
                try:
                    return try_once()
                except Broken:
                    self._discard()
                    time.sleep(wait_s)
            return try_once()

        return self._start(keep_trying)

    def step(self, call: Call) -> Future[Result]:
        return self._start(lambda: self.environment.step(call))

    def finish(self) -> Future[Final]:
        def end() -> Final:
            final = self.environment.finish()
            self.pool.idle.append(self.environment)
            return final

        return self._start(end)

    def _start(self, work: Callable[[], Any]) -> Future:
        def guarded() -> Any:
            try:
                return work()
            except Broken:
                self._discard()
                raise

        return self.pool.threads.submit(guarded)

    def _discard(self) -> None:
        if self.environment is not None:
            self.environment.close()
            self.pool.all.discard(self.environment)
            self.environment = None
