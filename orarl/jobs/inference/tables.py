"""Write a file's rows again with the responses, as JSON Lines, CSV, TSV or Parquet."""

import base64
import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from orarl.data.columns import folded
from orarl.data.readers.text_files import kind_of
from orarl.data.settings import DataConfig
from orarl.data.sources import expand, raw_rows
from orarl.errors import InputError
from orarl.jobs.inference.responses import PredictedRecord
from orarl.runtime import atomic

KEY = "IN"
KINDS = ".jsonl", ".csv", ".tsv", ".parquet"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?%?\s*")


class Table:
    """The rows of `data.val_files`, and where they go. Making one checks that they can."""

    def __init__(self, data: DataConfig, output: Path, column: str) -> None:
        self.data, self.output, self.column, self.kind = data, output, column, kind_of(output)
        self.names = [name for source in data.paths("val") for name in expand(source, KEY)]
        if self.kind not in KINDS:
            raise InputError(f"Cannot tell which format {output} should have. End it in one of {', '.join(KINDS)}.")
        if self.kind == ".parquet" and [kind_of(Path(name)) for name in self.names] != [".parquet"]:
            raise InputError(f"{output} would take its columns' types from one Parquet file. End it in .jsonl or .csv.")
        if output.exists():
            raise InputError(f"{output} is already there, and is not overwritten. Delete it, or choose another name.")
        self.columns = list({name: None for row in self._rows() for name in row})
        taken = set(map(folded, self.columns))
        self.truncated = f"{column}_truncated" if "truncated" in (*taken, folded(column)) else "truncated"
        for name in (column, self.truncated):
            if folded(name) in taken:
                raise InputError(f"The records already have a column {name}. Name the new one: --column prediction.")
        output.parent.mkdir(parents=True, exist_ok=True)

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Under the file's own names, with its blank cells."""
        for name in self.names:
            for _, row in raw_rows(name, KEY, self.data, "val"):
                yield dict.fromkeys(getattr(row, "header", ())) | row

    def write(self, responses: Iterator[Sequence[PredictedRecord]]) -> None:
        """Write each row once for each of its responses."""
        with atomic.new_file(self.output) as partial:
            if self.kind == ".parquet":
                return self._write_parquet(partial, responses)
            rows = (
                row | {self.column: response.text, self.truncated: response.truncated}
                for row, of_row in zip(self._rows(), responses, strict=True)
                for response in of_row
            )
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self.kind == ".jsonl":
                    return file.writelines(_json(row) + "\n" for row in rows)
                header = [*self.columns, self.column, self.truncated]
                # Quoted, a cell stays whole also in a spreadsheet that splits lines at semicolons.
                writer = csv.writer(file, "excel" if self.kind == ".csv" else "excel-tab", quoting=csv.QUOTE_ALL)
                writer.writerow(map(_cell, header))
                writer.writerows([_cell(row.get(name)) for name in header] for row in rows)

    def _write_parquet(self, path: Path, responses: Iterator[Sequence[PredictedRecord]]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        text, truncated = pa.field(self.column, pa.string()), pa.field(self.truncated, pa.bool_())
        with (
            pq.ParquetFile(self.names[0], buffer_size=2**20, pre_buffer=False) as source,
            pq.ParquetWriter(path, source.schema_arrow.append(text).append(truncated)) as writer,
        ):
            for batch in source.iter_batches(1024):
                of_rows = list(islice(responses, len(batch)))
                flat = [response for of_row in of_rows for response in of_row]
                if len(flat) > len(batch):
                    batch = batch.take([number for number, of_row in enumerate(of_rows) for _ in of_row])
                batch = batch.append_column(text, pa.array([response.text for response in flat], text.type))
                flags = pa.array([response.truncated for response in flat], truncated.type)
                writer.write_batch(batch.append_column(truncated, flags))


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=_plain)


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = "" if value is None else _json(value) if isinstance(value, dict | list | bool) else _plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
