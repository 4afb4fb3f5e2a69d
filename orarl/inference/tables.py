"""Write a file's rows again with one more column, as JSON Lines, CSV, TSV or Parquet."""

import base64
import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from orarl import atomic
from orarl.data.columns import folded
from orarl.data.settings import DataConfig
from orarl.data.sources import expand, raw_rows
from orarl.data.text_files import kind_of
from orarl.errors import InputError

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
        if folded(column) in map(folded, self.columns):
            raise InputError(f"The records already have a column {column}. Name the new one: --column prediction.")
        output.parent.mkdir(parents=True, exist_ok=True)

    def _rows(self) -> Iterator[dict[str, Any]]:
        """Under the file's own names, with its blank cells."""
        for name in self.names:
            for _, row in raw_rows(name, KEY, self.data, "val"):
                yield dict.fromkeys(getattr(row, "header", ())) | row

    def write(self, replies: Iterator[str]) -> None:
        with atomic.new_file(self.output) as partial:
            if self.kind == ".parquet":
                return self._write_parquet(partial, replies)
            rows = (row | {self.column: reply} for row, reply in zip(self._rows(), replies, strict=True))
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                if self.kind == ".jsonl":
                    return file.writelines(_json(row) + "\n" for row in rows)
                header = [*self.columns, self.column]
                # Quoted, a cell stays whole also in a spreadsheet that splits lines at semicolons.
                writer = csv.writer(file, "excel" if self.kind == ".csv" else "excel-tab", quoting=csv.QUOTE_ALL)
                writer.writerow(map(_cell, header))
                writer.writerows([_cell(row.get(name)) for name in header] for row in rows)

    def _write_parquet(self, path: Path, replies: Iterable[str]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        field = pa.field(self.column, pa.string())
        with (
            pq.ParquetFile(self.names[0], buffer_size=2**20, pre_buffer=False) as source,
            pq.ParquetWriter(path, source.schema_arrow.append(field)) as writer,
        ):
            for batch in source.iter_batches(1024):
                writer.write_batch(batch.append_column(field, pa.array(islice(replies, len(batch)), field.type)))


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = "" if value is None else _json(value) if isinstance(value, dict | list | bool) else _plain(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
