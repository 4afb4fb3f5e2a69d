"""Records that a Python call gives as a list, a `datasets.Dataset` or a DataFrame."""

import hashlib
import io
import math
from collections.abc import Iterable, Iterator
from typing import Any

from orarl.data.columns import TableRow
from orarl.data.readers.arrow import arrow_rows, dataset_batches
from orarl.errors import InputError, brief
from orarl.plugins import Inline
from orarl.runtime.python_values import to_python

NAME_DIGEST_LENGTH = 8


def in_memory(records: Any, key: str) -> Inline:
    """Return a source that holds the records. It is named after their content, so equal ones find the same run."""
    rows = list(_to_rows(records, key))
    hasher = hashlib.sha256()  # it is fed row by row, since the text of all rows may not fit in memory
    for row in rows:
        content = sorted(row.items(), key=str) if isinstance(row, dict) else row
        hasher.update(ascii(content).encode())
    return Inline(rows, f"records-{hasher.hexdigest()[:NAME_DIGEST_LENGTH]}")


def memory_rows(source: Inline, key: str) -> Iterator[tuple[str, Any]]:
    """Yield the rows that the source holds. Messages name them by their split, as in `train row 3`."""
    split = "val" if key == "data.val_files" else "train"
    for row_number, row in enumerate(source.part, 1):
        yield f"{split} row {row_number}", row


def _to_rows(records: Any, key: str) -> Iterable[Any]:
    # A Dataset and a DataFrame are known by their methods, so that neither library has to be imported.
    if hasattr(records, "with_format") and not isinstance(records, dict):  # a DatasetDict is a dict
        return (row for _, row in arrow_rows(key, dataset_batches(records)))
    if hasattr(records, "to_dict") and hasattr(records, "columns"):
        return _data_frame_rows(records)
    if isinstance(records, dict) or not isinstance(records, Iterable):
        raise InputError(f"{key} is {brief(records)}. Give a path, a list of dicts, one Dataset or a DataFrame.")
    return (_as_stored_in_file(record) for record in records)


def _data_frame_rows(frame: Any) -> Iterator[TableRow]:
    columns = tuple(str(name) for name in frame.columns)
    missing_as_none = frame.astype(object).where(frame.notna(), None)
    for row in missing_as_none.to_dict("records"):
        cells = {str(name): _as_stored_in_file(cell) for name, cell in row.items() if cell is not None}
        yield TableRow(cells, columns)


def _as_stored_in_file(value: Any) -> Any:
    """Return a value as a file would hold it, with Python's types for NumPy's, None for NaN, and bytes for an image."""
    if hasattr(value, "getbands"):  # a Pillow image; TIFF holds every mode without loss
        file = io.BytesIO()
        value.save(file, "TIFF", compression="tiff_deflate")
        return file.getvalue()
    value = to_python(value)
    if isinstance(value, dict):
        return {name: _as_stored_in_file(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_stored_in_file(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
