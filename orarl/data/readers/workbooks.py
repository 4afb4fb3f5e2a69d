"""Read Excel's workbooks. A cell gives the text that it shows, and a formula the value that was saved with it."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

from orarl.data import limits
from orarl.data.columns import (
    ANSWER_KEYS,
    CLASS_KEYS,
    LAYOUT_KEYS,
    PASSAGE_KEYS,
    PROBLEM_KEYS,
    TEXT_KEYS,
    TableRow,
    fold_name,
    mapped_names,
)
from orarl.data.readers.tables import HEADER_SEARCH_LINES, SplitLine, find_header, missing_header_error, named_rows
from orarl.data.settings import DataConfig
from orarl.errors import InputError

ERROR_CELL_TYPE = "e"  # openpyxl's type for cells such as #N/A
_ESCAPED_CONTROL_CHARACTER = re.compile(r"_x(00[01][0-9A-Fa-f])_")
# In a number format, `_x` and `*x` only pad. Those, quoted or escaped text, and `[Red]` do not change the number.
_FORMAT_PADDING = re.compile(r"[_*].")
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')


class _MergedCell(NamedTuple):
    last_row: int
    text: str


def workbook_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, TableRow]]:
    """Yield the rows of the one sheet that holds records."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked_size(path, sum(item.file_size for item in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            yield from _record_rows(path, workbook, config)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise errors of their own
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as .xlsx or .csv.") from error


def _record_rows(path: Path, workbook: Any, config: DataConfig) -> Iterator[tuple[str, TableRow]]:
    headers = {}
    bodies = {}
    first_rows_by_sheet = []
    for sheet in workbook.worksheets:
        rows = _sheet_rows(sheet)
        first_rows = list(islice(rows, HEADER_SEARCH_LINES))
        first_rows_by_sheet.append(first_rows)
        header = find_header([SplitLine(row_number, "", cells) for row_number, cells in first_rows], config)
        if header is not None:
            headers[sheet.title] = header
            bodies[sheet.title] = chain(first_rows[header.line_number :], rows)
    if not headers:
        raise missing_header_error(path, [", ".join(cells) for _, cells in first_rows_by_sheet[0]])

    title = _choose_sheet(path, headers, config)
    return named_rows(f"{path} row", headers[title], bodies[title], config)


def _choose_sheet(path: Path, headers: dict[str, SplitLine], config: DataConfig) -> str:
    """Return the title of the sheet that holds the records, and refuse a workbook in which several may.

    Two kinds of sheet are skipped: a code book, which has no prompt column, and a note, which has neither a label nor
    the prompt column of the labelled sheet.
    """
    mapped_prompt_names = mapped_names({field: config.columns.get(field) for field in PROBLEM_KEYS})
    prompt_names = {*PROBLEM_KEYS, *TEXT_KEYS, *PASSAGE_KEYS, "instruction", "input", *mapped_prompt_names}
    label_names = {*ANSWER_KEYS, *CLASS_KEYS, *LAYOUT_KEYS, *mapped_names(config.columns)} - prompt_names
    columns = {title: set(map(fold_name, header.cells)) for title, header in headers.items()}

    titles = [title for title in columns if columns[title] & prompt_names]
    if not titles:
        titles = list(columns)
    labelled_titles = [title for title in titles if columns[title] & label_names]
    if len(labelled_titles) == 1:
        labelled_title = labelled_titles[0]
        prompt_columns = columns[labelled_title] & prompt_names
        titles = [title for title in titles if title == labelled_title or columns[title] & prompt_columns]
    if len(titles) > 1:
        raise InputError(f"{path} has records on the sheets {', '.join(titles)}. Save each as a file of its own.")
    return titles[0]


def _sheet_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's number and cells. A cell that is merged over several rows is in each that has other cells."""
    sheet.reset_dimensions()  # some programs write wrong ones
    merges = _find_merges(sheet)
    open_merges: dict[int, _MergedCell] = {}  # by column
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_displayed_text(cell) for cell in row]
        open_merges = {column: merged for column, merged in open_merges.items() if merged.last_row >= row_number}
        if any(cells):
            for column, merged in open_merges.items():
                while len(cells) <= column:
                    cells.append("")
                cells[column] = merged.text
        for column, last_row in merges.get(row_number, {}).items():
            text = cells[column] if column < len(cells) else ""
            open_merges[column] = _MergedCell(last_row, text)
        yield row_number, cells


def _find_merges(sheet: Any) -> dict[int, dict[int, int]]:
    """Map the first row and the column index of each merged cell to its last row.

    openpyxl's streaming mode omits merged cells, so they are read from the sheet's XML.
    """
    from openpyxl.utils.cell import range_boundaries

    merges: dict[int, dict[int, int]] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                first_column, first_row, _, last_row = range_boundaries(element.attrib["ref"])
                merges.setdefault(first_row, {})[first_column - 1] = last_row
            element.clear()
    return merges


def _displayed_text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == ERROR_CELL_TYPE:
        return ""
    if isinstance(value, str):
        text = _ESCAPED_CONTROL_CHARACTER.sub(lambda escape: chr(int(escape[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()  # Excel stores a date as its midnight
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _format_number(value, cell.number_format or "")
    return str(value)


def _format_number(value: float, number_format: str) -> str:
    """Write a number with the percent sign or the leading zeros that its format shows. It is never rounded by it."""
    positive_format = number_format.split(";")[0]
    number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits
    # The format `0%` shows 0.12 as 12%, but `0"%"` only appends the sign, and shows 12 as 12%.
    if "%" in _FORMAT_LITERAL.sub("", positive_format):
        number = number.scaleb(2)

    text = f"{number.normalize():f}"
    if set(positive_format) == {"0"}:  # the format `000` shows 7 as 007
        text = text.zfill(len(positive_format))
    if "%" in _FORMAT_PADDING.sub("", positive_format):
        text += "%"
    return text
