"""Each instance of a class has a process to itself, so that one can be killed and no other notices.

One helper imports the user's code, and forks those processes. They then start at once, and share its memory.
"""

import os
import signal
import threading
from contextlib import suppress
from multiprocessing import Pipe, reduction, resource_tracker
from multiprocessing.connection import Connection
from typing import Any

import psutil

from orarl import plugins
from orarl.envs.base import Broken, Final
from orarl.envs.classes import KEY, Instance
from orarl.runtime import redaction
from orarl.runtime.process import kill_process_tree, outlast_stop_signals, serve_parent, stop_signals_held
from orarl.tools.functions import Result
from orarl.types import Call


class Forker:
    """The rank's end of the helper."""

    def __init__(self, reference: str) -> None:
        from loky.backend import get_context  # its processes do not run the user's script again
        from loky.backend import resource_tracker as loky_tracker

        self.lock, (self.line, theirs) = threading.Lock(), Pipe()
        self.helper = get_context("loky").Process(target=_fork_on_demand, args=(theirs, reference, redaction.known()))
        self.helper.daemon = True
        for start in (resource_tracker.ensure_running, loky_tracker.ensure_running, self.helper.start):
            with stop_signals_held():  # apart, as a tracker's start lets the signals through again
                start()
        theirs.close()

    def fork(self) -> tuple[Connection, psutil.Process]:
        ours, theirs = Pipe()
        try:
            with self.lock, theirs:
                reduction.send_handle(self.line, theirs.fileno(), self.helper.pid)
                return ours, psutil.Process(self.line.recv())
        except (OSError, EOFError, psutil.Error) as error:
            raise Broken("its process could not be started") from error

    def close(self) -> None:
        self.line.close()
        kill_process_tree(self.helper.pid)
        self.helper.join()


class Forked:
    """An environment that passes each call on to its process."""

    def __init__(self, forker: Forker, timeout_s: float) -> None:
        self.timeout_s, (self.line, self.process) = timeout_s, forker.fork()

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        return self._ask("reset", row, seed)

    def step(self, call: Call) -> Result:
        return self._ask("step", call)

    def finish(self) -> Final:
        return self._ask("finish")

    def _ask(self, method: str, *arguments: Any) -> Any:
        what = {"step": "a step", "finish": "get_reward"}.get(method, method)
        try:
            self.line.send((method, arguments))
            if not self.line.poll(self.timeout_s):
                raise Broken(f"{what} took longer than env.timeout_s={self.timeout_s:g}")
            fault, value = self.line.recv()
        except (OSError, EOFError, RecursionError) as error:
            raise Broken(f"its process ended in {what}") from error
        if fault:
            raise Broken(f"{what} raised {fault}")
        return value

    def close(self) -> None:
        if self.process.is_running():
            kill_process_tree(self.process.pid)
        self.line.close()


def _fork_on_demand(line: Connection, reference: str, secrets: frozenset[str]) -> None:
    """It has no thread, which a fork could not copy. It ends when the rank's end of the line closes."""
    os.setpgid(0, 0)
    outlast_stop_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    redaction.remember(secrets)
    with suppress(Exception):  # then each reset fails instead, and says so
        plugins.load(reference, KEY)
    helper = os.getpid()
    with suppress(EOFError, OSError):
        while True:
            with Connection(reduction.recv_handle(line)) as own:
                if (child := os.fork()) == 0:
                    try:
                        line.close()
                        _serve(own, reference, helper)
                    finally:
                        kill_process_tree(os.getpid())
                with suppress(OSError):  # the child does so too; either may be first
                    os.setpgid(child, child)
                line.send(child)
    kill_process_tree(helper)


def _serve(line: Connection, reference: str, helper: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    serve_parent(helper)
    instance = None
    while True:
        method, arguments = line.recv()
        try:
            instance = instance or Instance(reference)
            line.send((None, getattr(instance, method)(*arguments)))
        except Exception as error:
            line.send((redaction.redact_message(f"{type(error).__name__}: {error}"), None))
