"""Give each instance of an environment class a process, so that one can be killed without harm to the others.

A fork server imports the user's code once, and forks a process for each instance. Those start at once, and share its
memory. A process pool would not do, because all calls of an episode must reach the same process.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe, reduction
from multiprocessing.connection import Connection
from typing import Any

import psutil

from orarl import redaction
from orarl.envs.base import EnvFailure, EpisodeEnd
from orarl.envs.classes import ClassInstance
from orarl.runtime.executor import process_context
from orarl.runtime.subprocesses import kill_process_tree, outlast_stop_signals, serve_parent, stop_signals_held
from orarl.tools.functions import Result
from orarl.types import Call


class ForkServer:
    """A rank's handle on the process that forks its environments."""

    def __init__(self, import_path: str, instance_class: Any = ClassInstance) -> None:
        """`instance_class` drives the user's code in a forked process, and its `load` imports that code."""
        self.lock = threading.Lock()
        self.connection, server_end = Pipe()
        self.process = process_context().Process(
            target=_run_fork_server, args=(server_end, import_path, instance_class, redaction.known_secrets())
        )
        self.process.daemon = True
        with stop_signals_held():
            self.process.start()
        server_end.close()

    def fork(self) -> tuple[Connection, psutil.Process]:
        """Start a process for one instance. Return the connection to it, and the process."""
        connection, child_end = Pipe()
        try:
            with self.lock, child_end:
                reduction.send_handle(self.connection, child_end.fileno(), self.process.pid)
                child_pid = self.connection.recv()
                return connection, psutil.Process(child_pid)
        except (OSError, EOFError, psutil.Error) as error:
            raise EnvFailure("its process could not be started") from error

    def close(self) -> None:
        """Kill the server, and every process that it has forked."""
        self.connection.close()
        kill_process_tree(self.process.pid)
        self.process.join()


class ProcessEnvironment:
    """An `Environment` that forwards each call to the process of its instance."""

    def __init__(self, server: ForkServer, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self.connection, self.process = server.fork()

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        return self.call("reset", row, seed, label="reset")

    def step(self, call: Call) -> Result:
        return self.call("step", call, label="a step")

    def finish(self) -> EpisodeEnd:
        return self.call("finish", label="get_reward")

    def close(self) -> None:
        if self.process.is_running():
            kill_process_tree(self.process.pid)
        self.connection.close()

    def call(self, method: str, *arguments: Any, label: str) -> Any:
        """Call a method of the process's instance. `label` names the call in messages."""
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(self.timeout_s):
                raise EnvFailure(f"{label} took longer than env.timeout_s={self.timeout_s:g}")
            error_text, value = self.connection.recv()
        except (OSError, EOFError, RecursionError) as error:
            raise EnvFailure(f"its process ended in {label}") from error
        if error_text:
            raise EnvFailure(f"{label} raised {error_text}")
        return value


def _run_fork_server(rank: Connection, import_path: str, instance_class: Any, secrets: frozenset[str]) -> None:
    """Fork a child for each pipe that the rank sends, until the rank closes its connection.

    This process must start no thread, since a fork copies only the calling one.
    """
    os.setpgid(0, 0)
    outlast_stop_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    redaction.register_secrets(secrets)
    with suppress(Exception):  # Each reset then fails instead, and reports why.
        instance_class.load(import_path)
    with suppress(EOFError, OSError):
        while True:
            _fork_child(rank, partial(instance_class, import_path))
    kill_process_tree(os.getpid())


def _fork_child(rank: Connection, make_instance: Callable[[], Any]) -> None:
    """Wait for a pipe from the rank, fork a child that serves an instance on it, and send back the child's id."""
    server_pid = os.getpid()
    with Connection(reduction.recv_handle(rank)) as child_end:
        child_pid = os.fork()
        if child_pid == 0:
            try:
                rank.close()
                _serve_instance(child_end, make_instance, server_pid)
            finally:
                kill_process_tree(os.getpid())
        with suppress(OSError):  # The child makes its process group too, and either may be first.
            os.setpgid(child_pid, child_pid)
        rank.send(child_pid)


def _serve_instance(connection: Connection, make_instance: Callable[[], Any], server_pid: int) -> None:
    """Answer each `(method, arguments)` with `(error text, value)`, until the connection closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    serve_parent(server_pid)
    instance = None
    while True:
        method, arguments = connection.recv()
        try:
            if instance is None:
                instance = make_instance()
            value = getattr(instance, method)(*arguments)
            connection.send((None, value))
        except Exception as error:
            error_text = redaction.redact_message(f"{type(error).__name__}: {error}")
            connection.send((error_text, None))
