"""Records that a Python call gives as a list, a `datasets.Dataset` or a DataFrame."""

import hashlib
import io
import math
from collections.abc import Iterable, Iterator
from typing import Any

from orarl.data.columns import Row
from orarl.data.readers.parquet import BATCH, arrow_rows
from orarl.errors import InputError, brief
from orarl.plugins import Inline


def in_memory(records: Any, key: str) -> Inline:
    """A source that is named after its content, so that equal records find the same run folder."""
    rows, digest = list(_rows(records, key)), hashlib.sha256()
    for row in rows:
        digest.update(ascii(sorted(row.items(), key=str) if isinstance(row, dict) else row).encode())
    return Inline(rows, f"records-{digest.hexdigest()[:8]}")


def memory_rows(source: Inline, key: str) -> Iterator[tuple[str, Any]]:
    name = "val" if key == "data.val_files" else "train"
    return ((f"{name} row {number}", row) for number, row in enumerate(source.part, 1))


def _rows(records: Any, key: str) -> Iterable[Any]:
    if hasattr(records, "with_format") and not isinstance(records, dict):  # a Dataset; its media stay bytes or paths
        return (row for _, row in arrow_rows(key, records.with_format("arrow").iter(BATCH)))
    if hasattr(records, "to_dict") and hasattr(records, "columns"):  # a DataFrame, whose empty cells are NaN or None
        rows = records.astype(object).where(records.notna(), None).to_dict("records")
        names = tuple(map(str, records.columns))
        return (Row({str(name): _plain(cell) for name, cell in row.items() if cell is not None}, names) for row in rows)
    if isinstance(records, dict) or not isinstance(records, Iterable):
        raise InputError(f"{key} is {brief(records)}. Give a path, a list of dicts, one Dataset or a DataFrame.")
    return map(_plain, records)


def _plain(value: Any) -> Any:
    """As a file would hold it: no NumPy values, and a Pillow image as bytes."""
    if hasattr(value, "getbands"):
        value.save(file := io.BytesIO(), "TIFF", compression="tiff_deflate")
        return file.getvalue()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value
