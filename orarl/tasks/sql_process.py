"""Run queries that can only read, in a child process.

SQLite's limit on memory holds for a whole process and cannot be lifted again, so it must not be set in the caller's.
The child runs this file as a script, which therefore imports only the standard library. For the same reason, the two
exchange plain tuples, as pickles over the child's standard input and output.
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

MAX_ROWS = 10_000
MAX_RESULT_BYTES = 16 * 2**20
MAX_HEAP_BYTES = 512 * 2**20
INSTRUCTIONS_PER_TIME_CHECK = 1000
_READING_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_FORBIDDEN_FUNCTIONS = ("load_extension", "fts3_tokenizer")

# The rows, the number of columns, and each (table, column) that was read. Counting rows reads the column "".
QueryOutput = tuple[list[tuple], int, set[tuple[str, str]]]


def run_query(query: str, uri: str, timeout_s: float) -> QueryOutput:
    """Run `query` on the database at `uri`. Raise `ValueError` unless it is one query that reads, within the limits."""
    output = _query_process(os.getpid()).run(query, uri, timeout_s)
    if isinstance(output, str):
        raise ValueError(output)
    return output


class _QueryProcess:
    """The child process. It starts at the first query, and ends when its parent does, which closes its input."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    def run(self, query: str, uri: str, timeout_s: float) -> QueryOutput | str:
        """Return the query's output, or the reason why it failed."""
        with self.lock:
            if self.process is None:
                command = [sys.executable, "-I", "-S", __file__]
                self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self.process.stdin is not None
            assert self.process.stdout is not None
            try:
                pickle.dump((query, uri, timeout_s), self.process.stdin)
                self.process.stdin.flush()
                return pickle.load(self.process.stdout)
            except (EOFError, BrokenPipeError) as error:
                self.stop()
                raise RuntimeError("The process that runs SQL queries has ended.") from error
            except BaseException:
                self.stop()  # After an interruption, the next query would get this one's output.
                raise

    def stop(self) -> None:
        """End the child, if it runs."""
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.process = None


@cache
def _query_process(pid: int) -> _QueryProcess:
    """Return the child of the process `pid`. A forked process must not share its parent's."""
    return _QueryProcess()


# What follows runs in the child.


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    with suppress(EOFError, BrokenPipeError):
        while True:
            query, uri, timeout_s = pickle.load(sys.stdin.buffer)
            pickle.dump(_output_or_reason(query, uri, timeout_s), sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _output_or_reason(query: str, uri: str, timeout_s: float) -> QueryOutput | str:
    deadline = time.monotonic() + timeout_s
    try:
        return _execute(query, uri, deadline)
    except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
        if time.monotonic() > deadline:
            return f"it takes over {timeout_s:g} s"
        return str(error) or "out of memory"


def _execute(query: str, uri: str, deadline: float) -> QueryOutput:
    columns_read = set()

    def authorize(action: int, table: str | None, name: str | None, *_: Any) -> int:
        """Allow only reading, and note what is read. `name` is that of a column or a function, by the action."""
        if action == sqlite3.SQLITE_READ:
            columns_read.add((str(table).lower(), str(name).lower()))
        if action == sqlite3.SQLITE_FUNCTION and str(name).lower() in _FORBIDDEN_FUNCTIONS:
            return sqlite3.SQLITE_DENY
        return sqlite3.SQLITE_OK if action in _READING_ACTIONS else sqlite3.SQLITE_DENY

    with closing(sqlite3.connect(f"{uri}?mode=ro", uri=True)) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        connection.executescript(f"PRAGMA temp_store=MEMORY; PRAGMA hard_heap_limit={MAX_HEAP_BYTES}")
        # The first use of these tables declares them, which the authorizer would take for a write.
        connection.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')").fetchall()
        connection.set_authorizer(authorize)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, INSTRUCTIONS_PER_TIME_CHECK)

        cursor = connection.execute(query)
        if cursor.description is None:
            raise ValueError("it is no query")
        rows = []
        num_bytes = 0
        for row in cursor:
            rows.append(row)
            num_bytes += sum(len(value) for value in row if isinstance(value, str | bytes))
            if len(rows) > MAX_ROWS or num_bytes > MAX_RESULT_BYTES:
                raise ValueError(f"its result is over {MAX_ROWS:,} rows or {MAX_RESULT_BYTES:,} bytes")
        return rows, len(cursor.description), columns_read


if __name__ == "__main__":
    _serve()
