"""Read rows from files, with every value as it was written."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.parquet import parquet_rows
from orarl.data.settings import DataConfig
from orarl.data.tables import table_rows
from orarl.errors import InputError, brief

Rows = Iterator[tuple[str, Any]]  # where the row is, and the row
LIST_KEYS = ("records", "data", "samples", "results")


def file_rows(path: Path, key: str, config: DataConfig) -> Rows:
    """`key` is the setting that named the file."""
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Check the path.")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{key}: cannot tell the format of {path}. Save it as one of {', '.join(READERS)}.")
    try:
        yield from reader(path, config)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {config.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its "
            "encoding: data.encoding=utf-16 or data.encoding=cp1252."
        ) from error
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error}") from error


def _parse(text: str, path: Path, first_line: int, fix: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = brief(text[max(0, error.pos - 30) : error.pos + 30])
        where = f"{path} line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}) near {near}. {fix}") from error
    except RecursionError as error:
        raise limits.too_deep(f"{path} line {first_line}") from error
    except ValueError as error:
        raise InputError(f"{path} line {first_line}: cannot read this JSON: {error}") from error


def _jsonl(path: Path, config: DataConfig) -> Rows:
    with path.open(encoding=config.encoding) as file:
        for number, line in enumerate(limits.lines(file, path), 1):
            if line.strip():
                yield f"{path} line {number}", _parse(line.strip(), path, number, "Write one object per line.")


def _json(path: Path, config: DataConfig) -> Rows:
    if path.stat().st_size > limits.JSON_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {limits.JSON_FILE_BYTES:,} bytes for .json. Save it as .jsonl.")
    fix = "If the file has one object per line, name it .jsonl."
    document = _parse(path.read_text(encoding=config.encoding), path, 1, fix)
    if isinstance(document, dict):
        document = next((document[key] for key in LIST_KEYS if isinstance(document.get(key), list)), [document])
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{path} row {number}", row


READERS: dict[str, Callable[[Path, DataConfig], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": table_rows,
    ".tsv": table_rows,
    ".parquet": lambda path, _: parquet_rows(path),
}
