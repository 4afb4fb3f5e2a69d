"""Where users' rewards and tools run: processes with a time limit, and an event loop. Both start when first used."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from multiprocessing import resource_tracker
from typing import Any

import pebble

from orarl.runtime.process import stop_signals_held


class Runner:
    """Each process first calls `start(this process's id, *start_args)`."""

    def __init__(
        self, processes: int, concurrency: int, timeout_s: float, start: Callable[..., None], *start_args: Any
    ):
        self.processes, self.concurrency, self.timeout_s = processes, concurrency, timeout_s
        self.start, self.start_args = start, start_args
        self._pool: pebble.ProcessPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # one for the run: HTTP clients bind to theirs

    def in_a_process(self, function: Callable[..., Any], *args: Any) -> Future:
        if self._pool is None:
            from loky.backend import get_context  # its processes do not run the user's script again
            from loky.backend import resource_tracker as loky_tracker

            pebble.CONSTS.term_timeout = 0  # our processes outlast SIGTERM, so it need not wait before it kills one
            for tracker in (resource_tracker, loky_tracker):
                with stop_signals_held():  # apart, as a tracker's start lets the signals through again
                    tracker.ensure_running()
            arguments = os.getpid(), *self.start_args
            self._pool = pebble.ProcessPool(self.processes, 0, self.start, arguments, get_context("loky"))
        with stop_signals_held():
            return self._pool.schedule(function, args, timeout=self.timeout_s)

    def in_the_loop(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Future:
        """Await `function(*args)`, `concurrency` at a time. The loop has its own thread: the caller's may run one."""
        if self._loop is None:
            self._loop, self._slots = asyncio.new_event_loop(), asyncio.Semaphore(self.concurrency)
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()

        async def in_turn() -> Any:
            async with self._slots:
                return await function(*args)

        return asyncio.run_coroutine_threadsafe(in_turn(), self._loop)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(self.timeout_s)
            if not self._thread.is_alive():
                self._loop.close()
        self._pool = self._loop = None
