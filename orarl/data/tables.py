"""CSV and TSV as spreadsheets save them. Cells stay text, so `007` and `1/2` are what was typed."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import KNOWN, PROBLEM_KEYS, STRUCTURED, folded, spelled
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief

HEADER_LINES = 30  # in which the header must stand


def table_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with path.open(encoding=config.encoding) as file:
        skipped, delimiter, header = _find_header(list(islice(limits.lines(file, path), HEADER_LINES)), path, config)
        spelled(f"{path} line {skipped}", tuple(filter(None, header)))
        meanings = {folded(name): field for field, name in config.columns.items()}
        fields = [meanings.get(folded(name), folded(name)) for name in header]
        file.seek(0)
        reader = _reader(islice(limits.lines(file, path), skipped, None), delimiter, strict=True)
        while True:
            where = f"{path} line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise InputError(f'{where}: {error}. Put a cell in "quotes", and double the quotes in it.') from error
            if cells is None:
                return
            if stray := [cell for cell in cells[len(header) :] if cell.strip()]:
                raise InputError(
                    f"{where} has more cells than the header's {len(header)}; the first extra is {brief(stray[0])}. "
                    f'Put a cell that holds {delimiter!r} in "quotes".'
                )
            filled = [column for column in zip(header, fields, cells, strict=False) if column[0] and column[2].strip()]
            if any(cell.strip() != name for name, _, cell in filled):  # neither blank, nor the header again
                yield where, {name: _value(where, field, cell) for name, field, cell in filled}


def _reader(lines: Any, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(lines: list[str], path: Path, config: DataConfig) -> tuple[int, str, list[str]]:
    """The line, separator and cells that name the most of our fields. A title above the header names none."""
    known, most, best = KNOWN | set(map(folded, config.columns.values())), 0, None
    for number, line in enumerate(lines, 1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            cells = [cell.strip() for cell in next(_reader([line[:100_000]], delimiter), [])]
            if (count := len(known.intersection(map(folded, cells)))) > most and _may_replace(best, cells):
                most, best = count, (number, delimiter, cells)
    if best is None:
        if "\0" in "".join(lines):
            raise UnicodeError("it holds NUL bytes, as UTF-16 does")
        first = brief([line.strip() for line in lines if line.strip()][:2], 160)
        raise InputError(
            f"{path} has no header that names a column {', '.join(PROBLEM_KEYS)}; it starts with {first}. Add a "
            "header, or name your columns: data.columns.prompt=Text data.columns.answer=Label."
        )
    return best


def _may_replace(best: tuple[int, str, list[str]] | None, cells: list[str]) -> bool:
    """A line further down is the header only if it is wider; else it is a row that happens to hold our words."""
    return best is None or sum(map(bool, cells)) > sum(map(bool, best[2]))


def _value(where: str, field: str, cell: str) -> Any:
    if field in STRUCTURED and cell.startswith(("[", "{")):
        try:
            return json.loads(cell)
        except RecursionError as error:
            raise limits.too_deep(where) from error
        except ValueError as error:
            if field != "messages" and cell.rstrip()[-1] not in "]}":  # such as the path "[old] a.mp4"
                return cell
            raise InputError(
                f'{where}: {field} is {brief(cell)}, which is not JSON. Write it as ["a", "b"].'
            ) from error
    if field in PROBLEM_KEYS and cell.startswith("[{"):
        with suppress(ValueError, RecursionError, TypeError):
            if all("role" in message for message in json.loads(cell)):
                return json.loads(cell)
    return cell
