"""The names of a record's fields: which we read, and how a file's own spelling and `data.columns` map onto them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from orarl.data.media import fields as media_fields
from orarl.data.readers.saved_values import path_steps, value_at
from orarl.errors import InputError

CHAT_KEYS = ("messages", "conversations", "conversation")
PROBLEM_KEYS = ("problem", "question", "prompt", *CHAT_KEYS)
ANSWER_KEYS = ("answer", "ground_truth", "oracle_label", "oracle_labels", "solution")
TASK_KEYS = ("task", "task_name", "problem_type", "task_source", "scoring_family", "question_type")
TEACHER_KEYS = ("tool_calls", "teacher_calls")
ALIASES = (PROBLEM_KEYS, ANSWER_KEYS, TASK_KEYS, TEACHER_KEYS, *media_fields.KEYS.values(), ("source", "data_source"))
# In a table, a cell of these columns that opens with a bracket is JSON.
STRUCTURED = {"messages", "demonstration", "options", "reward_model", "extra_info", *TEACHER_KEYS}.union(
    *media_fields.KEYS.values()
)
KNOWN = STRUCTURED.union(
    *ALIASES, ["oracle", "level", "data_type", "problem_id", "segmentation_output", "task_payload"]
)
# These keep the file's spelling, since users' rewards and templates may name them.
OTHER_ANSWER_KEYS = ("output", "response", "answers")
SYSTEM_KEYS, CONTEXT_KEYS, OPTION_KEYS = ("system", "system_prompt"), ("context",), ("options", "choices")
ALPACA_KEYS = ("instruction", "input", "history")
VERL_ANSWER = "reward_model.ground_truth"
LAYOUT_KEYS = {"instruction", "input", "completion", *OTHER_ANSWER_KEYS}
TEXT_KEYS = ("text", "sentence", "review", "content", "message", "comment", "tweet", "document")  # of some tasks
CLASS_KEYS = ("label_text", "label_name", "label", "class", "category", "sentiment", "intent", "topic", "target")
SHOWN_KEYS = {*PROBLEM_KEYS, *ALPACA_KEYS, *SYSTEM_KEYS, *CONTEXT_KEYS, *OPTION_KEYS, *media_fields.ALL_KEYS, "tools"}
# Under `metadata`, these count where the record lacks them.
METADATA_KEYS = ("problem_type", "question_type", "original_question_type", "data_type", *OPTION_KEYS)


class Row(dict[str, Any]):
    """A table's row, without its blank cells. `columns` are all of the table's, and `header` is how it spells them."""

    __slots__ = ("columns", "header")

    def __init__(self, cells: dict[str, Any], columns: tuple[str, ...] = (), header: tuple[str, ...] = ()) -> None:
        super().__init__(cells)
        self.columns, self.header = columns, header or columns


class ClassIndex(int):
    """A value of a column of classes. Reward functions get the number, and a label is its name."""

    name: str | None


@lru_cache(maxsize=4096)
def folded(name: object) -> str:
    """A name whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip("\ufeff\u200b").strip().casefold())


def field_names(columns: Mapping[str, Any]) -> set[str]:
    """By which a table's header is known."""
    return {*KNOWN, *LAYOUT_KEYS, *TEXT_KEYS, "label", "seed", *mapped_names(columns)}


def mapped_names(columns: Mapping[str, Any]) -> set[str]:
    """Return the folded names of the file's columns that a mapping reads."""
    paths = [path for column in columns.values() for path in column_paths(column)]
    return {folded(name) for path in paths for name in (path, *path_steps(path)[:1])}


def column_paths(column: Any) -> list[str]:
    """Return the paths in one value of `data.columns`."""
    if column is None:
        return []
    return list(map(str, column)) if isinstance(column, list | tuple) else [str(column)]


def option_list(cells: Iterable[Any]) -> list[Any]:
    """List options that have a cell each. A blank one keeps its place, unless only blank ones follow."""
    options = ["" if cell is None or cell != cell else cell for cell in cells]
    while options and options[-1] == "":
        options.pop()
    return options


def with_metadata(row: dict[str, Any]) -> dict[str, Any]:
    metadata = row.get("metadata")
    if not isinstance(metadata, dict):
        return row
    return row | {key: metadata[key] for key in METADATA_KEYS if key in metadata and row.get(key) is None}


@lru_cache(maxsize=256)
def _spelled(names: tuple[str, ...]) -> tuple[str, ...]:
    """The fields that we read get our spelling. Users' own keep theirs, for their rewards and templates."""
    return tuple(folded(name) if folded(name) in KNOWN else name.strip() for name in names)


@lru_cache(maxsize=256)
def _folded(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(folded, names))


def by_folded_name(row: dict[str, Any]) -> dict[str, Any]:
    names = _folded(own := tuple(row))
    return row if names == own else dict(zip(names, row.values(), strict=True)) | row


def spelled(where: str, names: tuple[str, ...]) -> tuple[str, ...]:
    clean = _spelled(names)
    if len(set(clean)) < len(clean):
        name = next(name for name in clean if clean.count(name) > 1)
        twins = " and ".join(repr(own) for own, same in zip(names, clean, strict=True) if same == name)
        raise InputError(f"{where}: {twins} name the same field. Rename or remove one.")
    return clean


def cell_at(row: dict[str, Any], path: str) -> Any:
    """Return the cell of the column that has this name, or else the value at this dotted path."""
    if path in row:
        return row[path]
    cells = by_folded_name(row)
    if folded(path) in cells:
        return cells[folded(path)]
    steps = path_steps(path)
    return value_at(cells.get(folded(steps[0])), steps[1:]) if steps else None


def renamed(where: str, row: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """A column that `columns` names keeps its own name too, and wins over the field's other names. Null drops one."""
    written = tuple(row)
    names = spelled(where, written)
    if names != written:
        row = dict(zip(names, row.values(), strict=True))
    if not columns:
        return row
    replaced = _replaced_names(tuple(columns))
    result = {name: value for name, value in row.items() if folded(name) not in replaced}
    for field, column in columns.items():
        cells = [cell_at(row, path) for path in column_paths(column)]
        if any(cell is not None for cell in cells):
            result[field] = option_list(cells) if isinstance(column, list | tuple) else cells[0]
    return result


@lru_cache(maxsize=64)
def _replaced_names(fields: tuple[str, ...]) -> set[str]:
    return {*fields, *(name for group in ALIASES if not set(fields).isdisjoint(group) for name in group)}
