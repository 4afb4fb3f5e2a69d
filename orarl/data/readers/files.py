"""Read rows from files, with every value as it was written."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl.data import limits
from orarl.data.columns import folded
from orarl.data.readers.parquet import parquet_rows
from orarl.data.readers.saved_values import value_at
from orarl.data.readers.tables import header_names, table_rows
from orarl.data.readers.text_files import kind_of, open_text, unpacked_size
from orarl.data.readers.workbooks import workbook_rows
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief

Rows = Iterator[tuple[str, Any]]  # where the row is, and the row
LIST_KEYS = ("records", "data", "samples", "results")


def file_rows(path: Path, key: str, config: DataConfig) -> Rows:
    """`key` is the setting that named the file."""
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Check the path.")
    if (reader := READERS.get(kind_of(path))) is None:
        raise InputError(f"{key}: cannot tell the format of {path}. Save it as one of {', '.join(READERS)}.")
    try:
        yield from reader(path, config)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {config.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its "
            "encoding: data.encoding=utf-16 or data.encoding=cp1252."
        ) from error
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error}") from error


def _parse(text: str, path: Path, first_line: int, fix: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = brief(text[max(0, error.pos - 30) : error.pos + 30])
        where = f"{path} line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}) near {near}. {fix}") from error
    except RecursionError as error:
        raise limits.too_deep(f"{path} line {first_line}") from error
    except ValueError as error:
        raise InputError(f"{path} line {first_line}: cannot read this JSON: {error}") from error


def _jsonl(path: Path, config: DataConfig) -> Rows:
    with open_text(path, config.encoding) as file:
        for number, line in enumerate(limits.lines(file, path), 1):
            if number == 1 and line.lstrip().startswith("["):
                raise InputError(
                    f"{path} line 1 starts a JSON array. Name the file .json, or write one object per line."
                )
            if line.strip():
                row = _parse(line.strip(), path, number, "Write one object per line.")
                if number == 1 and _from_pandas(row, config) is not None:
                    raise InputError(f"{path} is a table as pandas' to_json writes it. Name the file .json.")
                yield f"{path} line {number}", row


def _json(path: Path, config: DataConfig) -> Rows:
    if unpacked_size(path) > limits.JSON_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {limits.JSON_FILE_BYTES:,} bytes for .json. Save it as .jsonl.")
    with open_text(path, config.encoding) as file:
        document = _parse(file.read(), path, 1, "If the file has one object per line, name it .jsonl.")
    if isinstance(document, dict):
        listed = (document[key] for key in LIST_KEYS if isinstance(document.get(key), list))
        document = _from_pandas(document, config) or next(listed, [document])
    rows = document if isinstance(document, list) else [document]
    if rows and all(isinstance(row, dict) and _is_squad_article(row) for row in rows):
        rows = [question for article in rows for question in _squad_questions(article)]
    for number, row in enumerate(rows, 1):
        yield f"{path} row {number}", row


def _is_squad_article(row: dict[str, Any]) -> bool:
    paragraphs = row.get("paragraphs")
    if not isinstance(paragraphs, list) or not paragraphs:
        return False
    listed = [paragraph.get("qas") if isinstance(paragraph, dict) else None for paragraph in paragraphs]
    return all(isinstance(questions, list) and all(isinstance(q, dict) for q in questions) for questions in listed)


def _squad_questions(article: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each question, in the layout that SQuAD has on the Hugging Face hub."""
    for paragraph in article["paragraphs"]:
        for question in paragraph["qas"]:
            row = {"title": article.get("title"), "context": paragraph.get("context"), **question}
            if isinstance(answers := question.get("answers"), list):
                row["answers"] = {key: value_at(answers, [key]) or [] for key in ("text", "answer_start")}
            yield row


def _from_pandas(document: Any, config: DataConfig) -> list[Any] | None:
    """The rows of a table that `to_json` wrote by columns, which is its default, by index, or split."""
    if not isinstance(document, dict) or not document:
        return None
    if document.keys() == {"columns", "index", "data"}:
        return [dict(zip(document["columns"], cells, strict=False)) for cells in document["data"]]
    if not all(isinstance(part, dict) and part for part in document.values()):
        return None
    known, inner = header_names(config), next(iter(document.values())).keys()
    if known.intersection(map(folded, document)) and all(column.keys() == inner for column in document.values()):
        return [{name: column[key] for name, column in document.items()} for key in inner]
    by_index = known.intersection(map(folded, inner)) and not known.intersection(map(folded, document))
    return list(document.values()) if by_index else None


_TEXT: dict[str, Callable[[Path, DataConfig], Rows]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": table_rows,
    ".tsv": table_rows,
}
READERS = _TEXT | {".xlsx": workbook_rows, ".parquet": lambda path, _: parquet_rows(path)}
READERS |= {f"{kind}.gz": reader for kind, reader in _TEXT.items()}
