"""Read Parquet files, after measuring their unpacked size, which a file does not state."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.readers.arrow import BATCH_ROWS, arrow_rows
from orarl.errors import InputError

BUFFER_BYTES = 2**20  # without a buffer, Arrow reads a whole row group at once
INDEX_BATCH_ROWS = 1024  # for reading a column as indices into its dictionary, which are small


def parquet_rows(path: Path, only: Collection[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield all rows, or `only` those with these row numbers, counted from 1."""
    import pyarrow as pa

    try:
        with _open(path) as file:
            if only is None:
                _check_unpacked_size(path, file)
            first_row_number = 1
            for group in range(file.num_row_groups):
                num_rows = file.metadata.row_group(group).num_rows
                row_numbers = range(first_row_number, first_row_number + num_rows)
                if only is None or any(row_number in row_numbers for row_number in only):
                    batches = file.iter_batches(BATCH_ROWS, row_groups=[group])
                    yield from arrow_rows(str(path), batches, first_row_number, only)
                first_row_number += num_rows
    except MemoryError:  # Arrow's is also an `ArrowException`, but it is not the file's fault
        raise
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _open(path: Path, **options: Any) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False, **options)


def _check_unpacked_size(path: Path, file: Any) -> None:
    """Refuse a file as soon as one row group, or the whole, is known to be over its limit."""
    max_file_bytes = max(limits.ROW_GROUP_BYTES, limits.EXPANSION * path.stat().st_size)
    file_bytes = 0
    for group in range(file.num_row_groups):
        group_bytes = 0
        for part_bytes in _unpacked_part_sizes(path, file, group):
            group_bytes += part_bytes
            file_bytes += part_bytes
            if group_bytes > limits.ROW_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group that, unpacked, is over the limit of {limits.ROW_GROUP_BYTES:,} bytes. "
                    "Split it."
                )
            if file_bytes > max_file_bytes:
                raise InputError(
                    f"{path} unpacks to more than {limits.EXPANSION} times its size, and is over the limit of "
                    f"{limits.ROW_GROUP_BYTES:,} bytes for such a file. Remove what its rows repeat."
                )


def _unpacked_part_sizes(path: Path, file: Any, group: int) -> Iterator[int]:
    """Yield byte counts that sum to a row group's unpacked size.

    The metadata gives a column's size after encoding. Two encodings of text store a repeated value only once, so that
    9,000 copies of a 1 MB text count as 1 MB. Columns with those encodings are measured instead.
    """
    group_metadata = file.metadata.row_group(group)
    for column_index in range(group_metadata.num_columns):
        column = group_metadata.column(column_index)
        is_text_or_bytes = column.physical_type == "BYTE_ARRAY"
        if is_text_or_bytes and "DELTA_BYTE_ARRAY" in column.encodings:
            for batch in file.iter_batches(BATCH_ROWS, row_groups=[group], columns=[column.path_in_schema]):
                yield batch.nbytes
        elif is_text_or_bytes and column.has_dictionary_page:
            yield _dictionary_column_bytes(path, file.metadata, group, column)
        else:
            yield max(column.total_uncompressed_size, column.num_values)


def _dictionary_column_bytes(path: Path, file_metadata: Any, group: int, column: Any) -> int:
    """Return the unpacked size of a dictionary-encoded column, by summing the length of the entry at each index."""
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = [column.path_in_schema]
    total_bytes = 0
    first_dictionary_size = 0
    with _open(path, metadata=file_metadata, read_dictionary=columns) as file:
        for batch in file.iter_batches(INDEX_BATCH_ROWS, row_groups=[group], columns=columns):
            values = batch.column(0)
            while pa.types.is_nested(values.type):
                values = values.field(0) if pa.types.is_struct(values.type) else values.values
            if not pa.types.is_dictionary(values.type):
                total_bytes += values.nbytes
                continue

            lengths = pc.binary_length(values.dictionary).take(values.indices)
            total_bytes += pc.sum(lengths).as_py() or 0
            if first_dictionary_size == 0:
                first_dictionary_size = len(values.dictionary)
            # The dictionary grows only where the writer's was full. From there on the values are written out one by
            # one, so the metadata counts them.
            if len(values.dictionary) > first_dictionary_size:
                return max(total_bytes, column.total_uncompressed_size)
    return total_bytes
