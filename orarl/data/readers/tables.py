"""CSV and TSV, and the header of any table. Cells stay text, so `007` and `1/2` are what was typed."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import PROBLEM_KEYS, STRUCTURED, Row, field_names, folded, spelled
from orarl.data.readers.saved_values import parse_saved
from orarl.data.readers.text_files import kind_of, open_text
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse

HEADER_LINES = 30  # in which the header must stand
Header = tuple[int, str, list[str]]  # its line, its separator and its cells


def table_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Row]]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with open_text(path, config.encoding) as file:
        lines = list(islice(limits.lines(file, path), HEADER_LINES))
        guesses: list[Header] = [
            (number, delimiter, next(_reader([line[:100_000]], delimiter), []))
            for number, line in enumerate(lines, 1)
            for delimiter in ("\t,;|" if kind_of(path).startswith(".tsv") else ",;\t|")
        ]
        if (found := find_header(guesses, config)) is None:
            if "\0" in "".join(lines):
                raise UnicodeError("it holds NUL bytes, as UTF-16 does")
            raise no_header(path, [line.strip() for line in lines])
        file.seek(0)
        reader = _reader(islice(limits.lines(file, path), found[0], None), found[1], strict=True)
        yield from named_rows(f"{path} line", found, _numbered(reader, f"{path} line", found, config), config)


def _numbered(reader: Any, place: str, header: Header, config: DataConfig) -> Iterator[tuple[int, list[str]]]:
    skipped, delimiter, names = header
    number = skipped + 1
    try:
        for cells in reader:
            following = skipped + reader.line_num + 1
            if following > number + 1 and delimiter == "\t" and not config.legacy_reading:
                _check_quotes(f"{place} {number}", cells, len(names))
            yield number, cells
            number = following
    except csv.Error as error:
        raise InputError(f'{place} {number}: {error}. Put a cell in "quotes", and double the quotes in it.') from error


def _check_quotes(where: str, cells: list[str], width: int) -> None:
    """Many TSV files use no quoting. Refuse a quoted cell whose lines would each be a whole row without it."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    if width > 1 and len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines):
        refuse(
            f'{where}: a cell opens with the quote ", which would join {len(lines)} lines that each look like a row. '
            'Put that cell in "quotes" and double the quotes in it, or save the file as .jsonl or .xlsx.'
        )


def named_rows(
    place: str, found: Header, lines: Iterable[tuple[int, list[str]]], config: DataConfig
) -> Iterator[tuple[str, Row]]:
    number, delimiter, header = found
    names = spelled(f"{place} {number}", named := tuple(filter(None, header)))
    meanings = {folded(name): field for field, name in config.columns.items() if isinstance(name, str)}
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


def find_header(guesses: Sequence[Header], config: DataConfig) -> Header | None:
    """Choose the line that names the most of our fields. A title above the header names none."""
    known, most, best = header_names(config), 0, None
    for number, delimiter, raw in guesses:
        cells = [cell.strip() for cell in raw]
        count = len(known.intersection(map(folded, cells)))
        if count > most and _may_replace(best, cells):
            guess = number, delimiter, cells
            if config.legacy_reading or not _is_data_row(guess, count, guesses):
                most, best = count, guess
    return best


def header_names(config: DataConfig) -> set[str]:
    mappings = [config.columns, *(dict(own.columns) for own in config.source_settings("train", "val"))]
    return set().union(*map(field_names, mappings))


def _is_data_row(guess: Header, known: int, guesses: Sequence[Header]) -> bool:
    """Say whether a line with `known` of our names is a row under an earlier header, which has none of them."""
    number, delimiter, cells = guess
    widths = {(line, separator): _width(found) for line, separator, found in guesses if line <= number}
    after_gap = all(width == 0 for (line, _), width in widths.items() if line == number - 1)
    if known > 1 and (after_gap or known == sum(map(bool, cells))):
        return False
    if after_gap and max(widths.values()) == 1:  # a title above a single column
        return False
    for (line, separator), width in widths.items():
        own_width = widths[number, separator]
        if line < number and width >= own_width and (separator == delimiter or own_width > 1):
            return True
    return False


def _width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def no_header(path: Path, lines: list[str]) -> InputError:
    return InputError(
        f"{path} has no header that names a prompt column, such as {', '.join(PROBLEM_KEYS[:4])}; it starts with "
        f"{brief([*filter(None, lines)][:2], 160)}. Add a header, or name your columns: data.columns.prompt=Text "
        "data.columns.answer=Label."
    )


def _may_replace(best: Header | None, cells: list[str]) -> bool:
    """A line further down is the header only if it is wider; else it is a row that happens to hold our words."""
    return best is None or sum(map(bool, cells)) > sum(map(bool, best[2]))


def _value(where: str, field: str, cell: str) -> Any:
    if field in STRUCTURED and cell.startswith(("[", "{")):
        try:
            return parse_saved(cell) if field == "options" else json.loads(cell)
        except RecursionError as error:
            raise limits.too_deep(where) from error
        except ValueError as error:
            if field != "messages" and cell.rstrip()[-1] not in "]}":  # such as the path "[old] a.mp4"
                return cell
            raise InputError(
                f'{where}: {field} is {brief(cell)}, which is not JSON. Write it as ["a", "b"].'
            ) from error
    return cell
