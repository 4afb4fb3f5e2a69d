"""Where users' rewards and tools run: processes with a time limit, and one event loop. Both start when first used."""

import asyncio
import multiprocessing
import os
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from multiprocessing import resource_tracker
from typing import Any

import pebble

from orarl.config.schema import RewardConfig, ToolsConfig
from orarl.process import stop_signals_held


class Runner:
    def __init__(self, config: RewardConfig | ToolsConfig, start: Callable[..., None], *start_args: Any) -> None:
        """Each process first calls `start(this process's id, *start_args)`."""
        self.config, self.start, self.start_args = config, start, start_args
        self._processes: pebble.ProcessPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # one for the run: HTTP clients bind to theirs

    def schedule(self, function: Callable[..., Any], *args: Any) -> Future:
        if self._processes is None:
            pebble.CONSTS.term_timeout = 0  # our processes outlast SIGTERM, so it need not wait before it kills one
            with stop_signals_held():
                resource_tracker.ensure_running()  # apart, as its start lets the signals through again
            self._processes = pebble.ProcessPool(
                self.config.processes,
                initializer=self.start,
                initargs=(os.getpid(), *self.start_args),
                context=multiprocessing.get_context("spawn"),
            )
        with stop_signals_held():
            return self._processes.schedule(function, args, timeout=self.config.timeout_s)

    def gather(self, function: Callable[[Any], Awaitable[Any]], items: Iterable[Any]) -> list[Any]:
        """Await `function` on each item, `concurrency` at a time."""

        async def everything() -> list[Any]:
            slots = asyncio.Semaphore(self.config.concurrency)

            async def one(item: Any) -> Any:
                async with slots:
                    return await function(item)

            return await asyncio.gather(*map(one, items))

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(everything())

    def close(self) -> None:
        if self._processes is not None:
            self._processes.stop()
            self._processes.join()
        if self._loop is not None:
            self._loop.close()
        self._processes = self._loop = None
