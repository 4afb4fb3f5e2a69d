"""Run the user's functions under a time limit: sync ones in processes, and async ones in an event loop."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import pebble

from orarl.runtime.subprocesses import serve_parent, stop_signals_held

T = TypeVar("T")


class CallTimeout(Exception):
    """A call passed its time limit. If it ran in a process, that process has been killed."""


class ProcessDied(Exception):
    """The process of a call ended before the call returned."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


def process_context() -> Any:
    """Return the multiprocessing context in which every process that runs the user's code starts.

    It is loky's, because the standard `spawn` would run the user's main script again in each process.
    """
    from loky.backend import get_context
    from loky.backend import resource_tracker as loky_tracker

    for tracker in (resource_tracker, loky_tracker):
        # Each gets its own block, because starting a tracker unblocks the signals.
        with stop_signals_held():
            tracker.ensure_running()
    return get_context("loky")


class Executor:
    """A process pool and an event loop, each of which starts when it is first used.

    A call's future raises `CallTimeout` or `ProcessDied`, or else what the function raised. Time in the queue does not
    count against `timeout_s`. Each process first calls `initializer`, which is the place for slow imports.
    """

    def __init__(
        self, *, processes: int, concurrency: int, timeout_s: float, initializer: Callable[[], None] | None = None
    ) -> None:
        self.processes = processes
        self.concurrency = concurrency
        self.timeout_s = timeout_s
        self.initializer = initializer
        self._pool: pebble.ProcessPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Call `function(*args)` on the main thread of one of the processes."""
        if self._pool is None:
            self._pool = self._start_pool()
        with stop_signals_held():  # The first call starts the processes.
            scheduled = self._pool.schedule(function, args, timeout=self.timeout_s)
        future: Future[T] = Future()
        scheduled.add_done_callback(partial(_copy_result, target=future))
        return future

    def submit_async(self, function: Callable[..., Awaitable[T]], *args: Any, timed: bool = True) -> Future[T]:
        """Await `function(*args)` in the event loop, with at most `concurrency` calls in flight."""
        if self._loop is None:
            self._loop = self._start_loop()
        timeout_s = self.timeout_s if timed else None
        return asyncio.run_coroutine_threadsafe(self._await_with_limits(timeout_s, function, *args), self._loop)

    def close(self) -> None:
        """Kill the processes and stop the loop, without waiting for the calls that are under way."""
        if self._pool is not None:
            self._pool.stop()
            self._pool.join()
            self._pool = None
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop_thread.join(self.timeout_s)
            if not self._loop_thread.is_alive():
                self._loop.close()
            self._loop = None

    def _start_pool(self) -> pebble.ProcessPool:
        # Our processes ignore SIGTERM, so pebble need not wait for one to end before it kills it.
        pebble.CONSTS.term_timeout = 0
        return pebble.ProcessPool(
            max_workers=self.processes,
            initializer=_initialize_process,
            initargs=(os.getpid(), self.initializer),
            context=process_context(),
        )

    def _start_loop(self) -> asyncio.AbstractEventLoop:
        """Start the one loop that serves all calls, since an HTTP client binds to the loop that first uses it.

        It has a thread to itself, because the caller's thread may already run a loop, as in a notebook.
        """
        loop = asyncio.new_event_loop()
        self._slots = asyncio.Semaphore(self.concurrency)
        self._loop_thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._loop_thread.start()
        return loop

    async def _await_with_limits(self, timeout_s: float | None, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        async with self._slots:
            try:
                return await asyncio.wait_for(function(*args), timeout_s)
            except asyncio.TimeoutError as error:
                raise CallTimeout from error


def _initialize_process(parent_pid: int, initializer: Callable[[], None] | None) -> None:
    serve_parent(parent_pid)
    if initializer is not None:
        initializer()


def _copy_result(source: Future[T], target: Future[T]) -> None:
    """Complete `target` as pebble's future `source` ended, with our exceptions in place of pebble's."""
    try:
        target.set_result(source.result())
    except concurrent.futures.TimeoutError:
        target.set_exception(CallTimeout())
    except pebble.ProcessExpired as error:
        target.set_exception(ProcessDied(error.exitcode))
    except BaseException as error:
        target.set_exception(error)
