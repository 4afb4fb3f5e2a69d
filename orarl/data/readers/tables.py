"""What CSV files and workbooks share: finding a table's header, and naming the cells of its rows by it.

Cells stay text, so `007` and `1/2` are what was typed.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orarl.data import limits
from orarl.data.columns import (
    KNOWN,
    LAYOUT_KEYS,
    PASSAGE_KEYS,
    PROBLEM_KEYS,
    STRUCTURED_KEYS,
    TEXT_KEYS,
    TableRow,
    canonical_names,
    fold_name,
    mapped_names,
)
from orarl.data.saved_values import parse_saved
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief

HEADER_SEARCH_LINES = 30  # the header must be among these first lines


class SplitLine(NamedTuple):
    """One of a table's first lines, split at one delimiter. It may be the header."""

    line_number: int  # counted from 1
    delimiter: str  # empty in a workbook
    cells: list[str]

    @property
    def num_filled(self) -> int:
        """Return how many cells are not blank."""
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def width(self) -> int:
        """Return the number of cells up to the last that is not blank."""
        return max((position for position, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def known_header_names(config: DataConfig) -> set[str]:
    """Return the folded names by which a header is recognised: those that we read, and those that the user maps."""
    names = {*KNOWN, *LAYOUT_KEYS, *TEXT_KEYS, *PASSAGE_KEYS, "label", "seed"}
    names |= mapped_names(config.columns)
    for settings in config.source_settings("train", "val"):
        names |= mapped_names(dict(settings.columns))
    return names


def find_header(candidates: Sequence[SplitLine], config: DataConfig) -> SplitLine | None:
    """Return the candidate that has the most known names, with its cells stripped, or None if none has any.

    The header need not be the first line, since a title may stand above it.
    """
    known_names = known_header_names(config)
    best: SplitLine | None = None
    best_num_known = 0
    for candidate in candidates:
        num_known = len(known_names.intersection(fold_name(cell.strip()) for cell in candidate.cells))
        if num_known <= best_num_known:
            continue
        # A later line replaces an earlier one only if it is wider. Otherwise it is a row that holds some of our words.
        if best is not None and candidate.num_filled <= best.num_filled:
            continue
        if not config.legacy_reading and _is_data_row(candidate, num_known, candidates):
            continue
        best = candidate._replace(cells=[cell.strip() for cell in candidate.cells])
        best_num_known = num_known
    return best


def _is_data_row(line: SplitLine, num_known: int, candidates: Sequence[SplitLine]) -> bool:
    """Return whether a line with `num_known` of our names is a row under an earlier header, which has none of them.

    Under the header `Id,Body,Type`, the line `2,Why?,question` has the name `question`, but it is a row. What tells
    a header from a title is that it is at least as wide as the line.
    """
    above = [other for other in candidates if other.line_number < line.line_number]
    splits_of_line = [other for other in candidates if other.line_number == line.line_number]
    follows_blank_line = all(other.width == 0 for other in above if other.line_number == line.line_number - 1)

    if num_known > 1 and (follows_blank_line or num_known == line.num_filled):
        return False
    is_single_column = max(other.width for other in above + splits_of_line) == 1
    if follows_blank_line and is_single_column:  # what stands above it is a title
        return False

    width_by_delimiter = {split.delimiter: split.width for split in splits_of_line}
    for earlier in above:
        width = width_by_delimiter[earlier.delimiter]
        is_plausible_delimiter = earlier.delimiter == line.delimiter or width > 1
        if is_plausible_delimiter and earlier.width >= width:
            return True
    return False


def missing_header_error(path: Path, first_lines: list[str]) -> InputError:
    """Return the error for a table in which `find_header` found nothing."""
    filled_lines = [line for line in first_lines if line]
    return InputError(
        f"{path} has no header that names a prompt column, such as {', '.join(PROBLEM_KEYS[:4])}; it starts with "
        f"{brief(filled_lines[:2], 160)}. Add a header, or name your columns: data.columns.prompt=Text "
        "data.columns.answer=Label."
    )


def named_rows(
    where_prefix: str, header: SplitLine, lines: Iterable[tuple[int, list[str]]], config: DataConfig
) -> Iterator[tuple[str, TableRow]]:
    """Yield the numbered lines under a header as rows. Blank lines and repeats of the header are skipped.

    `where_prefix` is what stands before a line's number in messages, such as `a.csv line`.
    """
    written_names = tuple(name for name in header.cells if name)
    names = canonical_names(f"{where_prefix} {header.line_number}", written_names)
    field_by_column = {fold_name(column): field for field, column in config.columns.items() if isinstance(column, str)}
    fields = [field_by_column.get(fold_name(name), fold_name(name)) for name in header.cells]

    for line_number, cells in lines:
        where = f"{where_prefix} {line_number}"
        if header.delimiter and len(cells) > len(fields):
            _check_extra_cells_are_blank(where, header, cells)
        values = {}
        differs_from_header = False
        for name, field, cell in zip(header.cells, fields, cells, strict=False):
            text = cell.strip()
            if name and text:
                values[name] = _parse_structured_cell(where, field, cell) if field in STRUCTURED_KEYS else cell
                if text != name:
                    differs_from_header = True
        if differs_from_header:
            yield where, TableRow(values, names, written_names)


def _check_extra_cells_are_blank(where: str, header: SplitLine, cells: list[str]) -> None:
    num_columns = len(header.cells)
    for cell in cells[num_columns:]:
        if cell.strip():
            raise InputError(
                f"{where} has more cells than the header's {num_columns}; the first extra is {brief(cell)}. "
                f'Put a cell that holds {header.delimiter!r} in "quotes".'
            )


def _parse_structured_cell(where: str, field: str, cell: str) -> Any:
    """Return the list or object that the cell holds as JSON, or else its text."""
    if not cell.startswith(("[", "{")):
        return cell
    try:
        return parse_saved(cell) if field == "options" else json.loads(cell)
    except RecursionError as error:
        raise limits.nesting_error(where) from error
    except ValueError as error:
        if field != "messages" and not cell.rstrip().endswith(("]", "}")):  # such as the path "[old] a.mp4"
            return cell
        raise InputError(f'{where}: {field} is {brief(cell)}, which is not JSON. Write it as ["a", "b"].') from error
