"""Read rows from files, with every value as it was written."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orarl.config.schema import DataConfig
from orarl.errors import InputError, brief

Rows = Iterator[tuple[str, Any]]  # where the row is, and the row
LIST_KEYS = ("records", "data", "samples", "results")


def read_rows(paths: Sequence[str], key: str, config: DataConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """`key` is the setting that named the files."""
    for path in map(Path, paths):
        if not path.is_file():
            raise InputError(f"{key}: there is no file {path}. Check the path.")
        reader = READERS.get(path.suffix.lower())
        if reader is None:
            raise InputError(f"{key}: cannot tell the format of {path}. Use one of {', '.join(READERS)}.")
        empty = True
        try:
            for where, row in reader(path, config):
                if not isinstance(row, dict):
                    raise InputError(f"{where}: {brief(row)} is not a row. Write an object with named fields.")
                empty = False
                yield where, row
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {config.encoding} text ({error}). Save it as UTF-8, or name its encoding: "
                "data.encoding=utf-16 or data.encoding=cp1252."
            ) from error
        except OSError as error:
            raise InputError(f"{key}: cannot read {path}: {error}") from error
        if empty:
            raise InputError(f"{key}: {path} has no rows.")


def _parse(text: str, path: Path, first_line: int, fix: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = brief(text[max(0, error.pos - 30) : error.pos + 30])
        where = f"{path} line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}) near {near}. {fix}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} line {first_line}: cannot read this JSON: {error}") from error


def _jsonl(path: Path, config: DataConfig) -> Rows:
    with path.open(encoding=config.encoding) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{path} line {number}", _parse(line.strip(), path, number, "Write one object per line.")


def _json(path: Path, config: DataConfig) -> Rows:
    fix = "If the file has one object per line, name it .jsonl."
    document = _parse(path.read_text(encoding=config.encoding), path, 1, fix)
    if isinstance(document, dict):
        document = next((document[key] for key in LIST_KEYS if isinstance(document.get(key), list)), [document])
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{path} row {number}", row


def _parquet(path: Path, config: DataConfig) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path} row {number}", _without_nulls(row)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct all keys of its column; take the filled-in ones out again."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


READERS: dict[str, Callable[[Path, DataConfig], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".parquet": _parquet,
}
