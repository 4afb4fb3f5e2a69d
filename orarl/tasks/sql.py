"""Write a query. It is right if it gives the label's result on a SQLite file, which it can only read."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean, unfenced
from orarl.tasks.sql_process import run_query
from orarl.types import Record

SECONDS = 5.0
_TOKEN = re.compile(r"""--[^\n]*|/\*.*?(?:\*/|$)|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|[\w.]+|[<>!=]+|\S""", re.S)


class Result(NamedTuple):
    """What a query gave, and what it read."""

    rows: list[tuple]
    width: int
    columns_read: set[tuple[str, str]]  # each with its table

    @property
    def tables_read(self) -> set[str]:
        return {table for table, _ in self.columns_read}


def result_of(query: str, database: Path) -> Result:
    """Run a query. Raise `ValueError` if it is no single query that only reads, or passes a limit."""
    rows, width, columns_read = run_query(query, database.as_uri(), SECONDS)
    return Result([tuple(map(_rounded, row)) for row in rows], width, columns_read)


def _rounded(value: Any) -> Any:
    """Keep 12 digits, and at least two places, since the order of a sum changes a float's last digits."""
    if not isinstance(value, float) or value == 0 or not math.isfinite(value):
        return value
    return round(value, max(2, 11 - math.floor(math.log10(abs(value)))))


@lru_cache(maxsize=64)
def _cached_result(query: str, database: Path, modified_ns: int) -> Result:
    return result_of(query, database)


def _result(query: str, record: Record) -> Result:
    database = _database(record)
    return _cached_result(query, database, database.stat().st_mtime_ns)


def _database(record: Record) -> Path:
    """A folder holds one for each `db_id`, as in Spider and BIRD."""
    if not isinstance(name := record.fields.get("database"), str):
        raise InputError(f"{record.where} has no database. Add that column, or set data.fields.database=FILE.")
    path, db_id = Path(name).absolute(), Path(str(record.fields.get("db_id"))).name
    if path.is_dir():
        path = path / db_id / f"{db_id}.sqlite"
    if not path.is_file():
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
            tables = "\n".join(f"{sql};" for (sql,) in _result(query, record).rows)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"{record.where}: {_database(record)} cannot be read: {error}. Name a SQLite file."
            ) from error
        return f"\nThe SQLite database has these tables:\n{tables}\nReply with one SQL query alone."

    def oracle(self, record: Record) -> str:
        return unfenced(str(record.answer))

    def truth(self, record: Record) -> Result:
        try:
            return _result(self.oracle(record), record)
        except InputError:
            raise
        except ValueError as error:
            raise ValueError(f"the answer {brief(record.answer)} cannot be run: {error}") from error

    def remark(self, record: Record) -> str | None:
        if self.truth(record).rows:
            return None
        return "have a query whose result is empty, so a reply must also use its columns and constants"

    def parse(self, response: str) -> str | None:
        return " ".join(unfenced(response).rstrip(";").split()) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        true = self.truth(record)
        try:
            given = result_of(unfenced(response), _database(record))
        except ValueError:
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        right = float(_is_right(unfenced(response), given, self.oracle(record), true, record))
        return {"overall": right, "format": 1.0, "accuracy": right}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scores = list(map(self.score, responses, records))
        return {"execution_accuracy": mean(s["accuracy"] for s in scores), "runs": mean(s["format"] for s in scores)}


def _is_right(query: str, given: Result, label: str, true: Result, record: Record) -> bool:
    if given.width != true.width or len(given.rows) != len(true.rows):
        return False
    if true.tables_read and true.tables_read.isdisjoint(given.tables_read):
        return False  # it is a guess, such as SELECT 1
    if not true.rows:  # as countless wrong queries give
        return given.columns_read == true.columns_read and _constants(query) == _constants(label)
    if given.rows == true.rows:
        return True
    ranks, accepted = _ranking(label, true, record)
    return any(_columns_match(given.rows, rows, ranks) for rows in accepted)


def _tokens(query: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(query) if not token[0].startswith(("--", "/*", ";"))]


def _constants(query: str) -> set[str]:
    """Return a query's numbers and strings. SQLite also takes a string in double quotes."""
    return {token[0].strip("'\"") for token in _tokens(query) if token[0][0] in "'\"0123456789"}


def _outer_tokens(query: str) -> Iterator[re.Match[str]]:
    """Yield the tokens that are inside no brackets."""
    depth = 0
    for token in _tokens(query):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            yield token


def _ranking(label: str, true: Result, record: Record) -> tuple[list[int], list[list[tuple]]]:
    """Return a rank for each row, which is equal for rows that may change places, and the results that are right.

    To find the ties of an ORDER BY, the label is run with its ties sorted upwards and then downwards. The two results
    hold the same rows up to the end of each tie. Where a LIMIT cuts through a tie, both choices of rows are right.
    """
    tokens = list(_outer_tokens(label))
    words = [token[0].lower() for token in tokens]
    if "order" not in words:
        return [0] * len(true.rows), [true.rows]
    exact = list(range(len(true.rows))), [true.rows]
    limit = words.index("limit") if "limit" in words else len(words)
    if {"offset", ","}.intersection(words[limit:]):  # the result may start inside a tie
        return exact
    end = tokens[limit - 1].end()
    results = []
    for direction in ("ASC", "DESC"):
        keys = "".join(f", {column} {direction}" for column in range(1, true.width + 1))
        try:
            results.append(_result(label[:end] + keys + label[end:], record).rows)
        except ValueError:  # the further keys took it past a limit
            return exact
    if any(len(rows) != len(true.rows) for rows in results):
        return exact
    ranks, rank = [], 0
    surplus: Counter[tuple] = Counter()
    for upwards, downwards in zip(*results, strict=True):
        ranks.append(rank)
        for row, change in ((upwards, 1), (downwards, -1)):
            surplus[row] += change
            if not surplus[row]:
                del surplus[row]
        if not surplus:
            rank += 1
    return ranks, [true.rows, *results]


def _columns_match(given: list[tuple], true: list[tuple], ranks: list[int], chosen: tuple[int, ...] = ()) -> bool:
    """Return whether some order of the given columns that starts with `chosen` gives the true rows, rank by rank."""
    ranked = Counter((rank, *(row[column] for column in chosen)) for rank, row in zip(ranks, given, strict=True))
    if ranked != Counter((rank, *row[: len(chosen)]) for rank, row in zip(ranks, true, strict=True)):
        return False
    # Of several columns with the same values, only one needs to be tried.
    left = {values: column for column, values in enumerate(zip(*given, strict=True)) if column not in chosen}
    return not left or any(_columns_match(given, true, ranks, (*chosen, column)) for column in left.values())
