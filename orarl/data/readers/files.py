"""Choose a file's reader by its suffix."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl.data.readers.csv_files import csv_rows
from orarl.data.readers.json_files import json_rows, jsonl_rows
from orarl.data.readers.parquet import parquet_rows
from orarl.data.readers.text_files import kind_of
from orarl.data.readers.workbooks import workbook_rows
from orarl.data.settings import DataConfig
from orarl.errors import InputError

READERS: dict[str, Callable[[Path, DataConfig], Iterator[tuple[str, Any]]]] = {
    ".jsonl": jsonl_rows,
    ".ndjson": jsonl_rows,
    ".json": json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".xlsx": workbook_rows,
    ".parquet": lambda path, config: parquet_rows(path),
    ".jsonl.gz": jsonl_rows,
    ".ndjson.gz": jsonl_rows,
    ".json.gz": json_rows,
    ".csv.gz": csv_rows,
    ".tsv.gz": csv_rows,
}


def file_rows(path: Path, key: str, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a file in any format of `READERS`. `key` is the setting that named the file."""
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Check the path.")
    reader = READERS.get(kind_of(path))
    if reader is None:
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
