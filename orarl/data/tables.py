"""CSV, TSV and Excel's workbooks. Cells stay text, so `007` and `1/2` are what was typed."""

import csv
import datetime
import json
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import PROBLEM_KEYS, STRUCTURED, Row, field_names, folded, spelled
from orarl.data.settings import DataConfig
from orarl.data.text_files import kind_of, open_text
from orarl.errors import InputError, brief

HEADER_LINES = 30  # in which the header must stand
Header = tuple[int, str, list[str]]  # its line, its separator and its cells


def table_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with open_text(path, config.encoding) as file:
        lines = list(islice(limits.lines(file, path), HEADER_LINES))
        guesses: Iterator[Header] = (
            (number, delimiter, next(_reader([line[:100_000]], delimiter), []))
            for number, line in enumerate(lines, 1)
            for delimiter in ("\t,;|" if kind_of(path).startswith(".tsv") else ",;\t|")
        )
        if (found := _find_header(guesses, config)) is None:
            if "\0" in "".join(lines):
                raise UnicodeError("it holds NUL bytes, as UTF-16 does")
            raise _no_header(path, [line.strip() for line in lines])
        file.seek(0)
        reader = _reader(islice(limits.lines(file, path), found[0], None), found[1], strict=True)
        yield from _rows(f"{path} line", found, _numbered(reader, f"{path} line", found[0]), config)


def workbook_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Row]]:
    """Of the one sheet that has a header. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked(path, sum(item.file_size for item in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones
                lines = enumerate((list(map(_shown, row)) for row in sheet.iter_rows()), 1)
                top = list(islice(lines, HEADER_LINES))
                if found := _find_header(((number, "", cells) for number, cells in top), config):
                    sheets[sheet.title] = found, chain(top[found[0] :], lines)
            if len(sheets) > 1:
                raise InputError(
                    f"{path} has records on the sheets {', '.join(sheets)}. Save each as a file of its own."
                )
            if not sheets:
                raise _no_header(path, [", ".join(cells) for _, cells in top])
            yield from _rows(f"{path} row", *sheets.popitem()[1], config)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # zipfile's, the XML parser's and openpyxl's own
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as .xlsx or .csv.") from error


def _shown(cell: Any) -> str:
    value, form = cell.value, getattr(cell, "number_format", None) or ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    number = Decimal(f"{value:.15g}").scaleb(2 * ("%" in form)).normalize()  # Excel keeps 15 digits
    return f"{number:f}".zfill(len(form) if set(form) == {"0"} else 0) + "%" * ("%" in form)


def _numbered(reader: Any, place: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    number = skipped + 1
    try:
        for cells in reader:
            yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{place} {number}: {error}. Put a cell in "quotes", and double the quotes in it.') from error


def _rows(
    place: str, found: Header, lines: Iterable[tuple[int, list[str]]], config: DataConfig
) -> Iterator[tuple[str, Row]]:
    number, delimiter, header = found
    names = spelled(f"{place} {number}", named := tuple(filter(None, header)))
    meanings = {folded(name): field for field, name in config.columns.items()}
    fields = [meanings.get(folded(name), folded(name)) for name in header]
    for number, cells in lines:
        where = f"{place} {number}"
        if delimiter and (stray := [cell for cell in cells[len(header) :] if cell.strip()]):
            raise InputError(
                f"{where} has more cells than the header's {len(header)}; the first extra is {brief(stray[0])}. "
                f'Put a cell that holds {delimiter!r} in "quotes".'
            )
        filled = [column for column in zip(header, fields, cells, strict=False) if column[0] and column[2].strip()]
        if any(cell.strip() != name for name, _, cell in filled):  # neither blank, nor the header again
            yield where, Row({name: _value(where, field, cell) for name, field, cell in filled}, names, named)


def _reader(lines: Any, delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(guesses: Iterable[Header], config: DataConfig) -> Header | None:
    """The one that names the most of our fields. A title above the header names none."""
    known, most, best = field_names(config.columns), 0, None
    for number, delimiter, raw in guesses:
        cells = [cell.strip() for cell in raw]
        if (count := len(known.intersection(map(folded, cells)))) > most and _may_replace(best, cells):
            most, best = count, (number, delimiter, cells)
    return best


def _no_header(path: Path, lines: list[str]) -> InputError:
    return InputError(
        f"{path} has no header that names a column {', '.join(PROBLEM_KEYS[:4])}; it starts with "
        f"{brief([*filter(None, lines)][:2], 160)}. Add a header, or name your columns: data.columns.prompt=Text "
        "data.columns.answer=Label."
    )


def _may_replace(best: Header | None, cells: list[str]) -> bool:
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
    return cell
