"""Run queries that can only read, in a child process.

SQLite's limit on memory holds for a whole process and cannot be lifted again, so it must not be set in the caller's.
The child runs this file as a script, which therefore imports only the standard library.
"""

import atexit
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from functools import cache
from typing import Any

MAX_ROWS, MAX_BYTES, HEAP_BYTES = 10_000, 2**24, 2**29
_READING = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE
_RISKY_FUNCTIONS = "load_extension", "fts3_tokenizer"
# The rows, the number of columns, and each table and column that was read. A column is "" where only rows were counted.
Reply = tuple[list[tuple], int, set[tuple[str, str]]]


def run_query(query: str, uri: str, timeout_s: float) -> Reply:
    """Run `query` on the database at `uri`. Raise `ValueError` unless it is one query that reads, within the limits."""
    reply = _child_of(os.getpid()).ask((query, uri, timeout_s))
    if isinstance(reply, str):
        raise ValueError(reply)
    return reply


class _Child:
    """The child process. It starts when first asked, and ends with its parent, which closes its input."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    def ask(self, request: tuple[str, str, float]) -> Reply | str:
        with self.lock:
            if self.process is None:
                command = [sys.executable, "-I", "-S", __file__]
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self.process.stdin and self.process.stdout
            try:
                pickle.dump(request, self.process.stdin)
                self.process.stdin.flush()
                return pickle.load(self.process.stdout)
            except (EOFError, BrokenPipeError) as error:
                self.stop()
                raise RuntimeError("The process that runs SQL queries has ended.") from error
            except BaseException:  # after an interruption, the next query would get this one's reply
                self.stop()
                raise

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None


@cache
def _child_of(pid: int) -> _Child:
    """Return this process's child. A forked process must not share its parent's."""
    return _Child()


def _execute(query: str, uri: str, deadline: float) -> Reply:
    read = set()

    def authorize(action: int, first: str | None, second: str | None, *_: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            read.add((str(first).lower(), str(second).lower()))
        is_risky = action == sqlite3.SQLITE_FUNCTION and str(second).lower() in _RISKY_FUNCTIONS
        return sqlite3.SQLITE_OK if action in _READING and not is_risky else sqlite3.SQLITE_DENY

    with closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.executescript(f"PRAGMA temp_store=MEMORY; PRAGMA hard_heap_limit={HEAP_BYTES}")
        # The first use of these tables declares them, which the authorizer would take for a write.
        connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')").fetchall()
        connection.set_authorizer(authorize)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        cursor = connection.execute(query)
        if cursor.description is None:
            raise ValueError("it is no query")
        rows, size = [], 0
        for row in cursor:
            rows.append(row)
            size += sum(len(value) for value in row if isinstance(value, str | bytes))
            if len(rows) > MAX_ROWS or size > MAX_BYTES:
                raise ValueError(f"its result is over {MAX_ROWS:,} rows or {MAX_BYTES:,} bytes")
        return rows, len(cursor.description), read


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    with suppress(EOFError, BrokenPipeError):
        while True:
            query, uri, timeout_s = pickle.load(sys.stdin.buffer)
            deadline = time.monotonic() + timeout_s
            reply: Reply | str
            try:
                reply = _execute(query, uri, deadline)
            except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
                reply = (
                    f"it takes over {timeout_s:g} s" if time.monotonic() > deadline else str(error) or "out of memory"
                )
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
