"""Parquet files: their rows, and their size once unpacked, which the file itself does not state."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import ClassIndex, Row
from orarl.errors import InputError

BATCH = 64
BUFFER_BYTES = 2**20  # without a buffer, Arrow reads a whole row group at once


def parquet_rows(path: Path, only: Collection[int] | None = None) -> Iterator[tuple[str, Any]]:
    """All rows, or `only` those with these numbers, counted from 1."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
            if only is None:
                _check_size(path, file)
            first = 1
            for group in range(file.num_row_groups):
                numbers = range(first, first := first + file.metadata.row_group(group).num_rows)
                if only is None or any(number in numbers for number in only):
                    yield from arrow_rows(path, file.iter_batches(BATCH, [group]), numbers.start, only)
    except MemoryError:
        raise
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def arrow_rows(
    name: object, batches: Iterable[Any], first: int = 1, only: Collection[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Rows that are not wanted never become Python objects."""
    for batch in batches:
        numbers = range(first, first := first + len(batch))
        if only is None:
            rows = zip(numbers, _as_python(name, batch), strict=True)
        else:
            wanted = [number for number in numbers if number in only]
            rows = zip(
                wanted, (_as_python(name, batch.slice(number - numbers.start, 1))[0] for number in wanted), strict=True
            )
        columns, readers = tuple(batch.schema.names), _readers(batch.schema)
        for number, row in rows:
            row |= {key: read(row[key]) for key, read in readers.items() if row[key] is not None}
            yield f"{name} row {number}", Row(_without_nulls(row), columns)


def _as_python(name: object, batch: Any) -> list[dict[str, Any]]:
    columns = {}
    for column, values in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[column] = values.to_pylist()
        except (OverflowError, ValueError) as error:  # such as a time after the year 9999
            raise InputError(
                f"{name}: its column {column} holds a value that Python cannot represent ({error}). Remove that column."
            ) from error
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _readers(schema: Any) -> dict[str, Callable[[Any], Any]]:
    """For the columns that do not store what they mean: JSON as its text, and a class as its number."""
    readers: dict[str, Callable[[Any], Any]] = {
        field.name: partial(_from_json, field.type) for field in schema if "arrow.json" in str(field.type)
    }
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for key, feature in described.items():
        if key in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            readers[key] = partial(_class_index, feature["names"])
    return readers


def _from_json(kind: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _from_json(kind.field(key).type, item) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_from_json(kind.value_type, item) for item in value]
    with suppress(ValueError, RecursionError):
        return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value
    return value


def _class_index(names: list[str], number: int) -> ClassIndex:
    index = ClassIndex(number)
    index.name = names[number] if 0 <= number < len(names) else None  # -1 marks a row without a label
    return index


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct all keys of its column; take the filled-in ones out again."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _check_size(path: Path, file: Any) -> None:
    most, total = max(limits.ROW_GROUP_BYTES, limits.EXPANSION * path.stat().st_size), 0
    for group in range(file.num_row_groups):
        size = 0
        for part in _unpacked_parts(path, file, group):
            size, total = size + part, total + part
            if size > limits.ROW_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group that, unpacked, is over the limit of {limits.ROW_GROUP_BYTES:,} bytes. "
                    "Split it."
                )
            if total > most:
                raise InputError(
                    f"{path} unpacks to more than {limits.EXPANSION} times its size, and is over the limit of "
                    f"{limits.ROW_GROUP_BYTES:,} bytes for such a file. Remove what its rows repeat."
                )


def _unpacked_parts(path: Path, file: Any, group: int) -> Iterator[int]:
    """Byte counts that sum to a row group's size. The header counts a repeated value once, so those are measured."""
    header = file.metadata.row_group(group)
    for column in map(header.column, range(header.num_columns)):
        if column.physical_type == "BYTE_ARRAY" and "DELTA_BYTE_ARRAY" in column.encodings:
            yield from (batch.nbytes for batch in file.iter_batches(BATCH, [group], [column.path_in_schema]))
        elif column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            yield _dictionary_bytes(path, file.metadata, group, column)
        else:
            yield max(column.total_uncompressed_size, column.num_values)


def _dictionary_bytes(path: Path, metadata: Any, group: int, column: Any) -> int:
    """The size of a column of indices into a dictionary, from the indices alone."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    names, total, entries = [column.path_in_schema], 0, None
    options = {"metadata": metadata, "read_dictionary": names, "buffer_size": BUFFER_BYTES, "pre_buffer": False}
    with pq.ParquetFile(path, **options) as file:
        for batch in file.iter_batches(16 * BATCH, [group], names):
            values = batch.column(0)
            while pa.types.is_nested(values.type):
                values = values.field(0) if pa.types.is_struct(values.type) else values.values
            if not pa.types.is_dictionary(values.type):
                total += values.nbytes
                continue
            total += pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
            if len(values.dictionary) > (entries := entries or len(values.dictionary)):
                return max(total, column.total_uncompressed_size)  # the dictionary was full; the rest is written out
    return total
