"""Write a query. It is right if it gives the label's result on a SQLite file, which it can only read."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean
from orarl.tasks.parsing import strip_code_fence
from orarl.tasks.sql_process import run_query
from orarl.types import Record

TIMEOUT_S = 5.0
SIGNIFICANT_DIGITS = 12
MIN_DECIMAL_PLACES = 2
TABLE_DEFINITIONS = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
_TOKEN = re.compile(
    r"""
      --[^\n]* | /\*.*?(?:\*/|$)                        # a comment
    | '(?:[^']|'')*' | "[^"]*" | `[^`]*` | \[[^\]]*\]   # a string or a quoted name
    | [\w.]+ | [<>!=]+ | \S                             # a word or a number, a comparison, or any other sign
    """,
    re.DOTALL | re.VERBOSE,
)

Rows = list[tuple]


class Result(NamedTuple):
    """What a query gave, and what it read."""

    rows: Rows
    num_columns: int
    columns_read: set[tuple[str, str]]  # each as (table, column)

    @property
    def tables_read(self) -> set[str]:
        return {table for table, _ in self.columns_read}


class Sql(Task):
    """The response is one query, and scores 1 if its result is that of the label's query."""

    name = "sql"
    aliases = ("text_to_sql",)
    may_hang = True
    reads = ("database", "db_id")
    label_in = ("sql", "query")

    def instruct(self, record: Record) -> str:
        database = _database_of(record)
        try:
            definitions = _execute_cached(TABLE_DEFINITIONS, database).rows
        except ValueError as error:
            raise InputError(f"{record.where}: {database} cannot be read: {error}. Name a SQLite file.") from error
        tables = "\n".join(f"{definition};" for (definition,) in definitions)
        return f"\nThe SQLite database has these tables:\n{tables}\nReply with one SQL query alone."

    def oracle(self, record: Record) -> str:
        return strip_code_fence(str(record.answer))

    def truth(self, record: Record) -> Result:
        database = _database_of(record)
        try:
            return _execute_cached(self.oracle(record), database)
        except ValueError as error:
            raise ValueError(f"the answer {brief(record.answer)} cannot be run: {error}") from error

    def remark(self, record: Record) -> str | None:
        if self.truth(record).rows:
            return None
        return "have a query whose result is empty, so a response must also use its columns and constants"

    def parse(self, response: str) -> str | None:
        query = strip_code_fence(response).rstrip(";")
        return " ".join(query.split()) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        expected = self.truth(record)
        query = strip_code_fence(response)
        try:
            actual = execute(query, _database_of(record))
        except ValueError:
            return {"overall": 0.0, "format": 0.0, "accuracy": 0.0}
        accuracy = float(self._is_right(query, actual, expected, record))
        return {"overall": accuracy, "format": 1.0, "accuracy": accuracy}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        scores = [self.score(response, record) for response, record in zip(responses, records, strict=True)]
        return {
            "execution_accuracy": mean(score["accuracy"] for score in scores),
            "runs": mean(score["format"] for score in scores),
        }

    def _is_right(self, query: str, actual: Result, expected: Result, record: Record) -> bool:
        if actual.num_columns != expected.num_columns or len(actual.rows) != len(expected.rows):
            return False
        if expected.tables_read and expected.tables_read.isdisjoint(actual.tables_read):
            return False  # It is a guess, such as SELECT 1.
        label = self.oracle(record)
        if not expected.rows:
            # Countless wrong queries give an empty result too.
            return actual.columns_read == expected.columns_read and _constants(query) == _constants(label)
        if actual.rows == expected.rows:
            return True
        ranks, accepted = _rank_rows(label, expected, _database_of(record))
        return any(_match_in_some_column_order(actual.rows, rows, ranks) for rows in accepted)


def execute(query: str, database: Path) -> Result:
    """Run a query. Raise `ValueError` unless it is a single query that only reads, and stays within the limits."""
    rows, num_columns, columns_read = run_query(query, database.as_uri(), TIMEOUT_S)
    return Result([tuple(map(_round_float, row)) for row in rows], num_columns, columns_read)


def _execute_cached(query: str, database: Path) -> Result:
    """Run one of our queries or a label's, which every response of a group needs again."""
    return _execute_on_version(query, database, database.stat().st_mtime_ns)


@lru_cache(maxsize=64)
def _execute_on_version(query: str, database: Path, modified_ns: int) -> Result:
    return execute(query, database)


def _round_float(value: Any) -> Any:
    """Round a float, because the order of a sum changes its last digits. Any other value stays as it is."""
    if not isinstance(value, float) or value == 0 or not math.isfinite(value):
        return value
    digits_before_point = math.floor(math.log10(abs(value))) + 1
    return round(value, max(MIN_DECIMAL_PLACES, SIGNIFICANT_DIGITS - digits_before_point))


def _database_of(record: Record) -> Path:
    """Return a record's SQLite file. A folder holds one for each `db_id`, as in Spider and BIRD."""
    name = record.fields.get("database")
    if not isinstance(name, str):
        raise InputError(f"{record.where} has no database. Add that column, or set data.fields.database=FILE.")
    path = Path(name).absolute()
    if path.is_dir():
        db_id = Path(str(record.fields.get("db_id"))).name
        path = path / db_id / f"{db_id}.sqlite"
    if not path.is_file():
        raise InputError(f"{record.where}: there is no database {path}. Check the path.")
    return path


def _tokens(query: str) -> list[re.Match[str]]:
    """Return a query's tokens, without comments and semicolons."""
    return [token for token in _TOKEN.finditer(query) if not token[0].startswith(("--", "/*", ";"))]


def _constants(query: str) -> set[str]:
    """Return a query's numbers and strings. SQLite also takes a string in double quotes."""
    texts = [token[0] for token in _tokens(query)]
    return {text.strip("'\"") for text in texts if text[0] in "'\"0123456789"}


def _outer_tokens(query: str) -> list[re.Match[str]]:
    """Return the tokens that are inside no brackets."""
    outer = []
    depth = 0
    for token in _tokens(query):
        if token[0] == "(":
            depth += 1
        elif token[0] == ")":
            depth -= 1
        if depth == 0:
            outer.append(token)
    return outer


def _rank_rows(label: str, expected: Result, database: Path) -> tuple[list[int], list[Rows]]:
    """Return a rank for each row, which is equal for rows that may change places, and the results that are right.

    Without an ORDER BY, all rows have one rank. With one, only tied rows share a rank. To find the ties, the label is
    run twice with all its columns as further sort keys, ascending and descending. Where a LIMIT cuts through a tie, the
    two runs choose different rows, and both choices are right.
    """
    num_rows = len(expected.rows)
    tokens = _outer_tokens(label)
    words = [token[0].lower() for token in tokens]
    if "order" not in words:
        return [0] * num_rows, [expected.rows]

    exact_order = (list(range(num_rows)), [expected.rows])
    limit_index = words.index("limit") if "limit" in words else len(words)
    if "offset" in words[limit_index:] or "," in words[limit_index:]:
        return exact_order  # The result may start inside a tie.

    end_of_keys = tokens[limit_index - 1].end()
    results = []
    for direction in ("ASC", "DESC"):
        more_keys = "".join(f", {column} {direction}" for column in range(1, expected.num_columns + 1))
        query = label[:end_of_keys] + more_keys + label[end_of_keys:]
        try:
            results.append(_execute_cached(query, database).rows)
        except ValueError:
            return exact_order  # The further keys took the query past a limit.
    ascending, descending = results
    if len(ascending) != num_rows or len(descending) != num_rows:
        return exact_order
    return _rank_ties(ascending, descending), [expected.rows, ascending, descending]


def _rank_ties(ascending: Rows, descending: Rows) -> list[int]:
    """Rank the rows of two results that differ only within ties. A tie ends where both have held the same rows so far.

    For example, [a, b, c, d] and [a, c, b, d] give the ranks [0, 1, 1, 2].
    """
    ranks = []
    rank = 0
    imbalance: Counter[tuple] = Counter()  # how much more often each row has come in `ascending`, if not equally often
    for ascending_row, descending_row in zip(ascending, descending, strict=True):
        ranks.append(rank)
        for row, change in ((ascending_row, 1), (descending_row, -1)):
            imbalance[row] += change
            if imbalance[row] == 0:
                del imbalance[row]
        if not imbalance:
            rank += 1
    return ranks


def _match_in_some_column_order(actual: Rows, expected: Rows, ranks: list[int], chosen: tuple[int, ...] = ()) -> bool:
    """Return whether some order of the actual columns gives the expected rows, rank by rank.

    This is a depth-first search. `chosen` are the actual columns that stand for the first expected ones so far.
    """
    actual_so_far: Counter[tuple] = Counter()
    expected_so_far: Counter[tuple] = Counter()
    for rank, actual_row, expected_row in zip(ranks, actual, expected, strict=True):
        actual_so_far[rank, tuple(actual_row[column] for column in chosen)] += 1
        expected_so_far[rank, expected_row[: len(chosen)]] += 1
    if actual_so_far != expected_so_far:
        return False

    # Of several columns with the same values, only one needs to be tried.
    columns = zip(*actual, strict=True)
    candidates = {values: column for column, values in enumerate(columns) if column not in chosen}
    if not candidates:
        return True
    return any(
        _match_in_some_column_order(actual, expected, ranks, (*chosen, column)) for column in candidates.values()
    )
