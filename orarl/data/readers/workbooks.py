"""Excel's workbooks. A cell is the text that it shows, and a formula gives the value that was saved with it."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from orarl.data import limits
from orarl.data.columns import ANSWER_KEYS, CLASS_KEYS, LAYOUT_KEYS, PROBLEM_KEYS, TEXT_KEYS, Row, folded, mapped_names
from orarl.data.readers.tables import HEADER_LINES, Header, find_header, named_rows, no_header
from orarl.data.settings import DataConfig
from orarl.errors import InputError

_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')  # the parts of a number format that are not codes
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # of a control character


def workbook_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Row]]:
    """Yield the rows of the one sheet that holds records."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            limits.check_unpacked(path, sum(item.file_size for item in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            headers, bodies, tops = {}, {}, []
            for sheet in book.worksheets:
                lines = _lines(sheet)
                tops.append(top := list(islice(lines, HEADER_LINES)))
                if header := find_header([(number, "", cells) for number, cells in top], config):
                    headers[sheet.title], bodies[sheet.title] = header, chain(top[header[0] :], lines)
            if not headers:
                raise no_header(path, [", ".join(cells) for _, cells in tops[0]])
            title = _sheet_of_records(path, headers, config)
            yield from named_rows(f"{path} row", headers[title], bodies[title], config)
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:  # zipfile's, the XML parser's and openpyxl's own
        raise InputError(f"{path} is not a readable workbook ({error}). Save it as .xlsx or .csv.") from error


def _sheet_of_records(path: Path, headers: dict[str, Header], config: DataConfig) -> str:
    """Pass over a code book, which has no prompt, and a note, which has neither the records' prompt nor a label."""
    mapped_prompt = mapped_names({field: config.columns.get(field) for field in PROBLEM_KEYS})
    prompt_names = mapped_prompt | {*PROBLEM_KEYS, *TEXT_KEYS, "instruction", "input"}
    label_names = {*ANSWER_KEYS, *CLASS_KEYS, *LAYOUT_KEYS, *mapped_names(config.columns)} - prompt_names
    names = {title: set(map(folded, header[2])) for title, header in headers.items()}
    fitting = [title for title in names if names[title] & prompt_names] or list(names)
    labelled = [title for title in fitting if names[title] & label_names]
    if len(labelled) == 1:
        prompts = names[labelled[0]] & prompt_names
        fitting = [title for title in fitting if title in labelled or names[title] & prompts]
    if len(fitting) > 1:
        raise InputError(f"{path} has records on the sheets {', '.join(fitting)}. Save each as a file of its own.")
    return fitting[0]


def _lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered rows. A cell that is merged over several rows is in each of them that has other cells."""
    sheet.reset_dimensions()  # some programs write wrong ones
    merges = _merged_rows(sheet)
    carried: dict[int, tuple[int, str]] = {}  # by column: the last row of a merged cell, and its text
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_shown, row))
        carried = {column: merged for column, merged in carried.items() if merged[0] >= number}
        if any(cells):
            for column, (_, text) in carried.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        for column, last in merges.get(number, {}).items():
            carried[column] = last, cells[column] if column < len(cells) else ""
        yield number, cells


def _merged_rows(sheet: Any) -> dict[int, dict[int, int]]:
    """Map the first row and the column of each merged cell to its last row. openpyxl's streaming mode omits these."""
    from openpyxl.utils.cell import range_boundaries

    merges: dict[int, dict[int, int]] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merges.setdefault(first, {})[column - 1] = last
            element.clear()
    return merges


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    form = (cell.number_format or "").split(";")[0]
    number = Decimal(f"{value:.15g}")  # Excel keeps 15 digits
    if "%" in _LITERAL.sub("", form):  # a percent sign in quotes is only shown
        number = number.scaleb(2)
    digits = f"{number.normalize():f}".zfill(len(form) if set(form) == {"0"} else 0)
    return f"{digits}%" if "%" in re.sub(r"[_*].", "", form) else digits
