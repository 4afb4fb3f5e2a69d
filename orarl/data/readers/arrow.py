"""Turn Arrow's record batches into rows. Parquet files and Hugging Face data sets are both read through this."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from orarl.data.columns import ClassIndex, TableRow
from orarl.errors import InputError

BATCH_ROWS = 64  # few, because a row may embed a whole clip
JSON_EXTENSION = "arrow.json"


def arrow_rows(
    name: str, batches: Iterable[Any], first_row_number: int = 1, only: Collection[int] | None = None
) -> Iterator[tuple[str, TableRow]]:
    """Yield the rows of the batches, or `only` those with these row numbers. The others never become objects."""
    for batch in batches:
        row_numbers = range(first_row_number, first_row_number + len(batch))
        first_row_number = row_numbers.stop
        columns = tuple(batch.schema.names)
        decoders = _column_decoders(batch.schema)
        for row_number, row in _numbered_rows(name, batch, row_numbers, only):
            for column, decode in decoders.items():
                if row[column] is not None:
                    row[column] = decode(row[column])
            yield f"{name} row {row_number}", TableRow(_without_nulls(row), columns)


def dataset_batches(dataset: Any) -> Iterable[Any]:
    """Return the Arrow batches of a `datasets.Dataset`, in which media stay bytes or paths, and are not decoded."""
    return dataset.with_format("arrow").iter(BATCH_ROWS)


def _numbered_rows(
    name: str, batch: Any, row_numbers: range, only: Collection[int] | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    if only is None:
        yield from zip(row_numbers, _to_dicts(name, batch), strict=True)
        return
    for offset, row_number in enumerate(row_numbers):
        if row_number in only:
            (row,) = _to_dicts(name, batch.slice(offset, 1))
            yield row_number, row


def _to_dicts(name: str, batch: Any) -> list[dict[str, Any]]:
    """Convert a batch to one dict for each row. It goes column by column, so that an error can name its column."""
    columns = {}
    for column, values in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[column] = values.to_pylist()
        except (OverflowError, ValueError) as error:  # such as a time after the year 9999
            raise InputError(
                f"{name}: its column {column} holds a value that Python cannot represent ({error}). Remove that column."
            ) from error
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _column_decoders(schema: Any) -> dict[str, Callable[[Any], Any]]:
    """Return a decoder for each column that stores JSON as its text, or a class as its number."""
    decoders: dict[str, Callable[[Any], Any]] = {}
    for field in schema:
        if JSON_EXTENSION in str(field.type):  # it may be nested in a struct or a list
            decoders[field.name] = partial(_decode_json, field.type)

    metadata = schema.metadata or {}
    description = json.loads(metadata.get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    for column, feature in features.items():
        is_class_label = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        if is_class_label and column in schema.names:
            decoders[column] = partial(_decode_class, feature["names"])
    return decoders


def _decode_json(arrow_type: Any, value: Any) -> Any:
    """Walk a value along with its type, and parse each text that has the JSON type. Broken JSON stays text."""
    if isinstance(value, dict):
        return {key: _decode_json(arrow_type.field(key).type, item) for key, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_json(arrow_type.value_type, item) for item in value]
    if value and getattr(arrow_type, "extension_name", "") == JSON_EXTENSION:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _decode_class(class_names: list[str], index: int) -> ClassIndex:
    value = ClassIndex(index)
    value.name = class_names[index] if 0 <= index < len(class_names) else None  # -1 marks a row without a label
    return value


def _without_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, since Arrow gives every struct all the keys of its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
