"""Write a query. It is right if it gives the label's result on a SQLite file, which it can only read."""

import re
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean, unfenced
from orarl.types import Record

SECONDS, MOST_ROWS, MOST_BYTES, HEAP_BYTES = 5.0, 10_000, 2**24, 2**29
_READING = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE


def _allow(action: int, first: str | None, second: str | None, *_: Any) -> int:
    risky = action == sqlite3.SQLITE_FUNCTION and str(second).lower() in ("load_extension", "fts3_tokenizer")
    return sqlite3.SQLITE_OK if action in _READING and not risky else sqlite3.SQLITE_DENY


def result_of(query: str, database: Path) -> list[tuple]:
    """Raises `ValueError` if it is no single query that only reads, or passes a limit."""
    deadline, rows, size = time.monotonic() + SECONDS, [], 0
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.executescript(f"PRAGMA temp_store=MEMORY; PRAGMA hard_heap_limit={HEAP_BYTES}")
            connection.set_authorizer(_allow)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            if (cursor := connection.execute(query)).description is None:
                raise ValueError("it is no query")
            for row in cursor:
                rows.append(
                    tuple(
                        float(f"{value:.9g}") if isinstance(value, float) and not value.is_integer() else value
                        for value in row
                    )
                )
                size += sum(len(value) for value in row if isinstance(value, str | bytes))
                if len(rows) > MOST_ROWS or size > MOST_BYTES:
                    raise ValueError(f"its result is over {MOST_ROWS:,} rows or {MOST_BYTES:,} bytes")
    except (sqlite3.Error, sqlite3.Warning, MemoryError) as error:
        raise ValueError(
            f"it takes over {SECONDS:g} s" if time.monotonic() > deadline else str(error) or "out of memory"
        ) from error
    return rows


_known = lru_cache(maxsize=64)(lambda query, database, version: result_of(query, database))


def _result(query: str, record: Record) -> list[tuple]:
    return _known(query, database := _database(record), database.stat().st_mtime_ns)


def _database(record: Record) -> Path:
    """A folder holds one for each `db_id`, as in Spider and BIRD."""
    if not isinstance(name := record.fields.get("database"), str):
        raise InputError(f"{record.where} has no database. Add that column, or set data.fields.database=FILE.")
    path, own = Path(name).absolute(), Path(str(record.fields.get("db_id"))).name
    if not (path := path / own / f"{own}.sqlite" if path.is_dir() else path).is_file():
        raise InputError(f"{record.where}: there is no database {path}. Check the path.")
    return path


class Sql(Task):
    name = "sql"
    aliases = ("text_to_sql",)
    label_in, reads = ("sql", "query"), ("database", "db_id")
    may_hang = True

    def instruct(self, record: Record) -> str:
        query = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        try:
            tables = "\n".join(f"{sql};" for (sql,) in _result(query, record))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{record.where}: {_database(record)} cannot be read: {error}. Name a SQLite file."
            ) from error
        return f"\nThe SQLite database has these tables:\n{tables}\nReply with one SQL query alone."

    def oracle(self, record: Record) -> str:
        return unfenced(str(record.answer))

    def truth(self, record: Record) -> list[tuple]:
        try:
            return _result(self.oracle(record), record)
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"the answer {brief(record.answer)} cannot be run: {error}") from error

    def parse(self, response: str) -> str | None:
        return " ".join(unfenced(response).rstrip(";").split()) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        true = self.truth(record)
        try:
            given = result_of(unfenced(response), _database(record))
        except ValueError:
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        right = float(given == true if _is_ordered(self.oracle(record)) else Counter(given) == Counter(true))
        return {"overall": right, "format": 1.0, "accuracy": right}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scores = list(map(self.score, responses, records))
        return {"execution_accuracy": mean(s["accuracy"] for s in scores), "runs": mean(s["format"] for s in scores)}


def _is_ordered(query: str) -> bool:
    """Whether it has an ORDER BY outside all brackets and quotes."""
    depth = 0
    for word in re.findall(r"""'[^']*'|"[^"]*"|[()]|\border\s+by\b""", query, re.I):
        depth += (word == "(") - (word == ")")
        if depth == 0 and word[0] in "oO":
            return True
    return False
