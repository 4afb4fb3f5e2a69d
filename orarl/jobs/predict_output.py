"""Write the input's rows again with the responses added, as JSON Lines, CSV, TSV or Parquet."""

import base64
import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from orarl.data.columns import fold_name
from orarl.data.readers.text_files import kind_of
from orarl.data.rows import raw_rows
from orarl.data.settings import DataConfig
from orarl.data.sources import expand
from orarl.errors import InputError
from orarl.jobs.generate import GeneratedResponse
from orarl.runtime import atomic

INPUT_NAME = "IN"  # Messages call the input by its name in the command's usage.
SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
PARQUET_BATCH_ROWS = 1024
PARQUET_BUFFER_BYTES = 2**20
# A spreadsheet runs a cell that starts like this as a formula, unless the whole cell is a number.
FORMULA_START = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?%?\s*")

Responses = Iterator[Sequence[GeneratedResponse]]  # those of each input row, in order


class OutputTable:
    """The output file of a prediction. The constructor checks that it can be written, before the model loads."""

    def __init__(self, data: DataConfig, path: Path, column: str) -> None:
        self.data = data
        self.path = path
        self.suffix = kind_of(path)
        self.input_files: list[str] = []
        for source in data.paths("val"):
            self.input_files += expand(source, INPUT_NAME)
        self._check_path()

        self.input_columns = self._read_input_columns()
        taken = {fold_name(name) for name in self.input_columns}
        self.response_column = column
        self.truncated_column = "truncated"
        if "truncated" in taken or fold_name(column) == "truncated":
            self.truncated_column = f"{column}_truncated"
        for name in (self.response_column, self.truncated_column):
            if fold_name(name) in taken:
                raise InputError(f"The records already have a column {name}. Name the new one: --column prediction.")
        path.parent.mkdir(parents=True, exist_ok=True)

    def _check_path(self) -> None:
        path = self.path
        if self.suffix not in SUFFIXES:
            raise InputError(f"Cannot tell which format {path} should have. End it in one of {', '.join(SUFFIXES)}.")
        input_suffixes = [kind_of(Path(name)) for name in self.input_files]
        if self.suffix == ".parquet" and input_suffixes != [".parquet"]:
            raise InputError(f"{path} would take its columns' types from one Parquet file. End it in .jsonl or .csv.")
        if path.exists():
            raise InputError(f"{path} is already there, and is not overwritten. Delete it, or choose another name.")

    def _read_input_columns(self) -> list[str]:
        """List the columns that any row has, in the order of their first appearance."""
        merged: dict[str, Any] = {}
        for row in self._read_input_rows():
            merged |= row
        return list(merged)

    def _read_input_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows under the file's column names. A table's blank cells, which the reader omits, are None."""
        for name in self.input_files:
            for _, row in raw_rows(name, INPUT_NAME, self.data, "val"):
                blank_row = dict.fromkeys(getattr(row, "header", ()))
                yield blank_row | row

    def write(self, responses: Responses) -> None:
        """Write each input row once for each of its responses. The file appears only when it is whole."""
        with atomic.new_file(self.path) as partial:
            if self.suffix == ".parquet":
                self._write_parquet(partial, responses)
                return
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self.suffix == ".jsonl":
                    file.writelines(_to_json(row) + "\n" for row in self._output_rows(responses))
                else:
                    self._write_csv(file, responses)

    def _output_rows(self, responses: Responses) -> Iterator[dict[str, Any]]:
        for row, row_responses in zip(self._read_input_rows(), responses, strict=True):
            for response in row_responses:
                yield row | {self.response_column: response.text, self.truncated_column: response.truncated}

    def _write_csv(self, file: TextIO, responses: Responses) -> None:
        header = [*self.input_columns, self.response_column, self.truncated_column]
        dialect = "excel" if self.suffix == ".csv" else "excel-tab"
        # Quotes keep a cell whole also in a spreadsheet that splits lines at semicolons.
        writer = csv.writer(file, dialect, quoting=csv.QUOTE_ALL)
        writer.writerow([_to_cell(name) for name in header])
        for row in self._output_rows(responses):
            writer.writerow([_to_cell(row.get(name)) for name in header])

    def _write_parquet(self, path: Path, responses: Responses) -> None:
        """Copy the input's Arrow batches, so that every column keeps its type."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        text_field = pa.field(self.response_column, pa.string())
        truncated_field = pa.field(self.truncated_column, pa.bool_())
        with (
            pq.ParquetFile(self.input_files[0], buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False) as source,
            pq.ParquetWriter(path, source.schema_arrow.append(text_field).append(truncated_field)) as writer,
        ):
            for batch in source.iter_batches(PARQUET_BATCH_ROWS):
                row_indices = []
                texts = []
                truncated = []
                for index, row_responses in enumerate(islice(responses, len(batch))):
                    for response in row_responses:
                        row_indices.append(index)
                        texts.append(response.text)
                        truncated.append(response.truncated)
                if len(row_indices) > len(batch):
                    batch = batch.take(row_indices)
                batch = batch.append_column(text_field, pa.array(texts, text_field.type))
                batch = batch.append_column(truncated_field, pa.array(truncated, truncated_field.type))
                writer.write_batch(batch)


def _to_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _to_json(value: Any) -> str:
    return json.dumps(_without_non_finite(value), ensure_ascii=False, default=_to_text)


def _without_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _to_cell(value: Any) -> str:
    """Return a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if value is None:
        return ""
    text = _to_json(value) if isinstance(value, dict | list | bool) else _to_text(value)
    if FORMULA_START.match(text) and not NUMBER.fullmatch(text):
        return f"'{text}"
    return text
