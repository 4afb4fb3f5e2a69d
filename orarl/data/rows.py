"""Read the rows of a source, whatever its kind, and give them our field names.

Each row comes in a pair with `where`, such as `train.jsonl line 3`, by which messages name it.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orarl.data import generated, limits
from orarl.data.columns import (
    PROBLEM_KEYS,
    PROMPT_INPUT_KEYS,
    by_folded_name,
    cell_at,
    column_paths,
    fold_name,
    rename_columns,
)
from orarl.data.readers.files import file_rows
from orarl.data.readers.hub import HUB, dataset_rows
from orarl.data.readers.memory import memory_rows
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief
from orarl.plugins import INLINE, Inline


def raw_rows(name: str, key: str, config: DataConfig, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of one file or data set as they were written. `key` is the setting that named it."""
    is_empty = True
    for where, row in _open_source(name, key, config, split):
        if not isinstance(row, dict):
            raise InputError(f"{where}: {brief(row)} is not a row. Write an object with named fields.")
        limits.check_nesting(where, row)
        is_empty = False
        yield where, row
    if is_empty:
        raise InputError(f"{key}: {name} has no rows.")


def _open_source(name: str, key: str, config: DataConfig, split: str) -> Iterator[tuple[str, Any]]:
    if name.startswith(generated.PREFIX):
        return generated.generated_rows(name, split)
    if isinstance(name, Inline):
        return memory_rows(name, key)
    if name.startswith(INLINE):  # a stored config holds the name of the records, but not the records
        raise InputError(f"{key}={name} were records in a Python call. Pass them again, or name a file.")
    if name.startswith(HUB):
        return dataset_rows(name, key, split)
    return file_rows(Path(name), key, config)


def mapped_row(where: str, row: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with our field names, and with None for the NaN that pandas writes for a missing value."""
    row = rename_columns(where, row, columns)
    for value in row.values():
        if value != value:  # only NaN differs from itself
            return {name: None if cell != cell else cell for name, cell in row.items()}
    return row


def columns_in_use(
    name: str, rows: Iterable[tuple[str, dict[str, Any]]], columns: Mapping[str, Any], predicting: bool
) -> dict[str, Any]:
    """Check that the file has each mapped column, and return the part of the mapping that applies to it.

    A file to predict needs only the columns that reach the prompt, and may have those under our names instead.
    """
    missing, file_columns = _find_missing_columns(rows, columns)
    available = by_folded_name(file_columns)
    for field, path in sorted(missing):
        our_names = PROBLEM_KEYS if field in PROBLEM_KEYS else (field,)
        has_our_name = any(our_name in available for our_name in our_names)
        if predicting and (has_our_name or field not in PROMPT_INPUT_KEYS):
            continue
        message = f"data.columns.{field}={path}: {name} has no such column, only {brief(list(file_columns), 200)}."
        if field in available:
            message += f" To read its own {field}, set data.columns.{field}={field}."
        raise InputError(message)

    missing_fields = {field for field, _ in missing}
    return {field: column for field, column in columns.items() if field not in missing_fields}


def _find_missing_columns(
    rows: Iterable[tuple[str, dict[str, Any]]], columns: Mapping[str, Any]
) -> tuple[set[tuple[str, str]], dict[str, None]]:
    """Return the pairs of a field and a path that no row has, and the file's columns as an ordered set.

    Reading stops as soon as every path has been seen, which is usually at the first row.
    """
    missing: set[tuple[str, str]] = set()
    for field, column in columns.items():
        missing.update((field, path) for path in column_paths(column))

    file_columns: dict[str, None] = {}
    for _, row in rows:
        file_columns |= dict.fromkeys(getattr(row, "columns", ()))  # a table's row also knows its blank columns
        file_columns |= dict.fromkeys(row)
        available = by_folded_name(file_columns)
        for field, path in list(missing):
            if fold_name(path) in available or cell_at(row, path) is not None:
                missing.remove((field, path))
        if not missing:
            break
    return missing, file_columns
