"""Read CSV and TSV files, whose delimiter is found together with their header."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import TableRow
from orarl.data.readers.tables import HEADER_SEARCH_LINES, SplitLine, find_header, missing_header_error, named_rows
from orarl.data.readers.text_files import kind_of, open_text
from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.runtime.refusals import refuse

# Where two delimiters fit a header equally well, the first wins.
CSV_DELIMITERS = (",", ";", "\t", "|")
TSV_DELIMITERS = ("\t", ",", ";", "|")
MAX_HEADER_CHARACTERS = 100_000


def csv_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, TableRow]]:
    """Yield the rows under the file's header."""
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with open_text(path, config.encoding) as file:
        first_lines = list(islice(limits.read_lines(file, path), HEADER_SEARCH_LINES))
        header = _read_header(path, first_lines, config)

        file.seek(0)
        body = islice(limits.read_lines(file, path), header.line_number, None)
        where_prefix = f"{path} line"
        yield from named_rows(where_prefix, header, _split_body(where_prefix, body, header, config), config)


def _read_header(path: Path, first_lines: list[str], config: DataConfig) -> SplitLine:
    """Split each of the first lines at each delimiter, and return the split that looks most like a header."""
    delimiters = TSV_DELIMITERS if kind_of(path).startswith(".tsv") else CSV_DELIMITERS
    candidates = []
    for line_number, line in enumerate(first_lines, 1):
        for delimiter in delimiters:
            reader = _csv_reader([line[:MAX_HEADER_CHARACTERS]], delimiter, strict=False)
            candidates.append(SplitLine(line_number, delimiter, next(reader, [])))

    header = find_header(candidates, config)
    if header is not None:
        return header
    if any("\0" in line for line in first_lines):
        raise UnicodeError("it holds NUL bytes, as UTF-16 does")
    raise missing_header_error(path, [line.strip() for line in first_lines])


def _csv_reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _split_body(
    where_prefix: str, body: Iterable[str], header: SplitLine, config: DataConfig
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, with the number of the line on which it starts. A quoted cell may span lines."""
    reader = _csv_reader(body, header.delimiter, strict=True)
    checks_quotes = header.delimiter == "\t" and not config.legacy_reading
    first_line = header.line_number + 1
    try:
        for cells in reader:
            last_line = header.line_number + reader.line_num
            if checks_quotes and last_line > first_line:
                _check_quote_joins_no_rows(f"{where_prefix} {first_line}", cells, len(header.cells))
            yield first_line, cells
            first_line = last_line + 1
    except csv.Error as error:
        raise InputError(
            f'{where_prefix} {first_line}: {error}. Put a cell in "quotes", and double the quotes in it.'
        ) from error


def _check_quote_joins_no_rows(where: str, cells: list[str], num_columns: int) -> None:
    """Refuse a quoted cell whose lines would each be a whole row without the quotes.

    Many TSV files use no quoting, so a text that happens to open with a quote would swallow the rows after it.
    """
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    each_line_is_a_row = all(line.count("\t") == num_columns - 1 for line in lines)
    if num_columns > 1 and len(lines) > 1 and each_line_is_a_row:
        refuse(
            f'{where}: a cell opens with the quote ", which would join {len(lines)} lines that each look like a row. '
            'Put that cell in "quotes" and double the quotes in it, or save the file as .jsonl or .xlsx.'
        )
