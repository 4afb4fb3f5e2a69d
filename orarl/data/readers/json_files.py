"""Read JSON Lines, and the common ways to keep rows in one JSON document."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import fold_name
from orarl.data.readers.tables import known_header_names
from orarl.data.readers.text_files import open_text, unpacked_size
from orarl.data.saved_values import value_at
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief

ROW_LIST_KEYS = ("records", "data", "samples", "results")  # under which a document may list its rows
ERROR_CONTEXT_CHARACTERS = 30  # are shown on each side of a syntax error


def jsonl_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Yield the value on each line that is not blank."""
    with open_text(path, config.encoding) as file:
        for line_number, line in enumerate(limits.read_lines(file, path), 1):
            text = line.strip()
            if not text:
                continue
            if line_number == 1 and text.startswith("["):
                raise InputError(
                    f"{path} line 1 starts a JSON array. Name the file .json, or write one object per line."
                )
            row = _parse(text, path, line_number, advice="Write one object per line.")
            if line_number == 1 and _pandas_rows(row, config) is not None:
                raise InputError(f"{path} is a table as pandas' to_json writes it. Name the file .json.")
            yield f"{path} line {line_number}", row


def json_rows(path: Path, config: DataConfig) -> Iterator[tuple[str, Any]]:
    """Yield the rows of one JSON document: a list, an object with a list, a pandas table, SQuAD, or a single row."""
    if unpacked_size(path) > limits.JSON_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {limits.JSON_FILE_BYTES:,} bytes for .json. Save it as .jsonl.")
    with open_text(path, config.encoding) as file:
        document = _parse(
            file.read(), path, first_line=1, advice="If the file has one object per line, name it .jsonl."
        )

    rows = _document_rows(document, config)
    if all(_is_squad_article(row) for row in rows):
        rows = list(_squad_questions(rows))
    for row_number, row in enumerate(rows, 1):
        yield f"{path} row {row_number}", row


def _parse(text: str, path: Path, first_line: int, advice: str) -> Any:
    """Parse JSON text that starts on the line `first_line` of its file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        start = max(0, error.pos - ERROR_CONTEXT_CHARACTERS)
        context = brief(text[start : error.pos + ERROR_CONTEXT_CHARACTERS])
        where = f"{path} line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}) near {context}. {advice}") from error
    except RecursionError as error:
        raise limits.nesting_error(f"{path} line {first_line}") from error
    except ValueError as error:  # such as an integer with more digits than Python converts
        raise InputError(f"{path} line {first_line}: cannot read this JSON: {error}") from error


def _document_rows(document: Any, config: DataConfig) -> list[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        table = _pandas_rows(document, config)
        if table:
            return table
        for key in ROW_LIST_KEYS:
            if isinstance(document.get(key), list):
                return document[key]
    return [document]


def _pandas_rows(document: Any, config: DataConfig) -> list[Any] | None:
    """Return the rows of a table that pandas' `to_json` wrote, or None if the document is no such table.

    `orient="columns"`, the default, writes `{"prompt": {"0": ...}}`, and `orient="index"` writes
    `{"0": {"prompt": ...}}`. They differ only in the level at which the names of our fields stand.
    """
    if not isinstance(document, dict) or not document:
        return None
    if document.keys() == {"columns", "index", "data"}:  # orient="split"
        return [dict(zip(document["columns"], cells, strict=False)) for cells in document["data"]]
    if not all(isinstance(part, dict) and part for part in document.values()):
        return None

    known_names = known_header_names(config)
    inner_keys = next(iter(document.values())).keys()
    if any(fold_name(key) in known_names for key in document):
        if any(column.keys() != inner_keys for column in document.values()):
            return None
        rows = []
        for index in inner_keys:
            rows.append({name: column[index] for name, column in document.items()})
        return rows
    if any(fold_name(key) in known_names for key in inner_keys):
        return list(document.values())
    return None


def _is_squad_article(row: Any) -> bool:
    """Return whether the row has the form `{"paragraphs": [{"qas": [{...}, ...]}, ...]}`."""
    if not isinstance(row, dict):
        return False
    paragraphs = row.get("paragraphs")
    if not paragraphs or not _is_list_of_objects(paragraphs):
        return False
    return all(_is_list_of_objects(paragraph.get("qas")) for paragraph in paragraphs)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _squad_questions(articles: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a row for each question, in the layout that SQuAD has on the Hugging Face Hub."""
    for article in articles:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                row = {"title": article.get("title"), "context": paragraph.get("context"), **question}
                answers = question.get("answers")
                if isinstance(answers, list):
                    row["answers"] = {key: value_at(answers, [key]) or [] for key in ("text", "answer_start")}
                yield row
