"""The names of a record's fields, and how a file's spelling and `data.columns` map onto them.

A field is something that we read from a record, such as its prompt. A column is what the user's file calls it.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from orarl.data.media.fields import ALL_KEYS, IMAGE_KEYS, VIDEO_KEYS
from orarl.data.saved_values import split_path, value_at
from orarl.errors import InputError

# The names under which each field may stand.
CHAT_KEYS = ("messages", "conversations", "conversation")
PROBLEM_KEYS = ("problem", "question", "prompt", *CHAT_KEYS)
ANSWER_KEYS = ("answer", "ground_truth", "oracle_label", "oracle_labels", "solution")
TASK_KEYS = ("task", "task_name", "problem_type", "task_source", "scoring_family", "question_type")
TEACHER_KEYS = ("tool_calls", "teacher_calls")
SOURCE_KEYS = ("source", "data_source")
ALIAS_GROUPS = (PROBLEM_KEYS, ANSWER_KEYS, TASK_KEYS, TEACHER_KEYS, IMAGE_KEYS, VIDEO_KEYS, SOURCE_KEYS)

# In a table, a cell of these columns that opens with a bracket is JSON.
STRUCTURED_KEYS = {"messages", "demonstration", "options", "reward_model", "extra_info", *TEACHER_KEYS, *ALL_KEYS}

# These get our spelling when a row is read, whatever their letter case and spacing in the file.
KNOWN = {"oracle", "level", "data_type", "problem_id", "segmentation_output", "task_payload"}
KNOWN.update(STRUCTURED_KEYS, *ALIAS_GROUPS)

# We read these too, but they keep the file's spelling, since users' rewards and templates may name them.
OTHER_ANSWER_KEYS = ("output", "response", "answers")
SYSTEM_KEYS = ("system", "system_prompt")
CONTEXT_KEYS = ("context",)
OPTION_KEYS = ("options", "choices")
ALPACA_KEYS = ("instruction", "input", "history")
LAYOUT_KEYS = {"instruction", "input", "completion", *OTHER_ANSWER_KEYS}
VERL_ANSWER = "reward_model.ground_truth"

# Tasks such as classification also take their prompt and their label from these.
TEXT_KEYS = ("text", "sentence", "review", "content", "message", "comment", "tweet", "document")
PASSAGE_KEYS = ("article", "dialogue", "mr")  # what the task `text` writes about. The last is E2E's
CLASS_KEYS = ("label_text", "label_name", "label", "class", "category", "sentiment", "intent", "topic", "target")

# These reach the prompt, so a file to predict needs them too.
PROMPT_INPUT_KEYS = {*PROBLEM_KEYS, *ALPACA_KEYS, *SYSTEM_KEYS, *CONTEXT_KEYS, *OPTION_KEYS, *ALL_KEYS, "tools"}

# A record that lacks one of these takes it from its `metadata` object.
METADATA_KEYS = ("problem_type", "question_type", "original_question_type", "data_type", *OPTION_KEYS)

_INVISIBLE_CHARACTERS = "\ufeff\u200b"  # the byte order mark and the zero-width space


class TableRow(dict[str, Any]):
    """A table's row, without its blank cells.

    `columns` names all of the table's columns in our spelling, and `header` names them in the table's.
    """

    __slots__ = ("columns", "header")

    def __init__(self, cells: dict[str, Any], columns: tuple[str, ...] = (), header: tuple[str, ...] = ()) -> None:
        super().__init__(cells)
        self.columns = columns
        self.header = header or columns


class ClassIndex(int):
    """A value of a `datasets.ClassLabel` column. Reward functions get the number, and the record's label is `name`."""

    name: str | None


@lru_cache(maxsize=4096)
def fold_name(name: object) -> str:
    """Return a name in the form by which names are compared, so that `Ground Truth` becomes `ground_truth`."""
    text = unicodedata.normalize("NFKC", str(name))
    text = text.strip(_INVISIBLE_CHARACTERS).strip().casefold()
    return re.sub(r"[\s_-]+", "_", text)


def by_folded_name(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row in which each value also stands under its folded name."""
    names = tuple(row)
    folded_names = _fold_names(names)
    if folded_names == names:
        return row
    return dict(zip(folded_names, row.values(), strict=True)) | row


# This and the other cached functions of a row's names run once for a whole file, whose rows have the same names.
@lru_cache(maxsize=256)
def _fold_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(fold_name(name) for name in names)


def first_value(row: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Return the value of the first of these keys that is set in the row, or None."""
    for key in keys:
        if row.get(key) is not None:
            return row[key]
    return None


def with_metadata(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row with those of `METADATA_KEYS` added that only its `metadata` object has."""
    metadata = row.get("metadata")
    if not isinstance(metadata, dict):
        return row
    added = {key: metadata[key] for key in METADATA_KEYS if key in metadata and row.get(key) is None}
    return row | added


def option_list(cells: Iterable[Any]) -> list[Any]:
    """Return options that have a cell each as one list. A blank one keeps its index, unless only blank ones follow."""
    options = []
    for cell in cells:
        is_blank = cell is None or cell != cell  # only NaN differs from itself
        options.append("" if is_blank else cell)
    while options and options[-1] == "":
        options.pop()
    return options


def column_paths(column: Any) -> list[str]:
    """Return the paths in one value of `data.columns`, which is a path, a list of paths, or None."""
    if column is None:
        return []
    if isinstance(column, list | tuple):
        return [str(path) for path in column]
    return [str(column)]


def mapped_names(columns: Mapping[str, Any]) -> set[str]:
    """Return the folded names of the file's columns that a mapping may read.

    The path `a.b` is either a column with that whole name or a value inside the column `a`, so it gives both.
    """
    names = set()
    for column in columns.values():
        for path in column_paths(column):
            names.add(fold_name(path))
            steps = split_path(path)
            if steps:
                names.add(fold_name(steps[0]))
    return names


def cell_at(row: dict[str, Any], path: str) -> Any:
    """Return the cell of the column that has this name, or else the value at this dotted path, or else None."""
    if path in row:
        return row[path]
    cells = by_folded_name(row)
    if fold_name(path) in cells:
        return cells[fold_name(path)]
    steps = split_path(path)
    if not steps:
        return None
    outer_cell = cells.get(fold_name(steps[0]))
    return value_at(outer_cell, steps[1:])


def canonical_names(where: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names with the known ones in our spelling. Refuse two that would then be the same."""
    canonical = _respell_known_names(names)
    if len(set(canonical)) < len(canonical):
        repeated = next(name for name in canonical if canonical.count(name) > 1)
        spellings = [repr(written) for written, name in zip(names, canonical, strict=True) if name == repeated]
        raise InputError(f"{where}: {' and '.join(spellings)} name the same field. Rename or remove one.")
    return canonical


@lru_cache(maxsize=256)
def _respell_known_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(fold_name(name) if fold_name(name) in KNOWN else name.strip() for name in names)


def rename_columns(where: str, row: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row with its known names in our spelling, and with the mapping `columns` applied.

    A mapped column also stays under its own name, and it replaces the field's aliases. So `{"prompt": "Text"}` turns
    `{"Text": "a", "question": "b"}` into `{"Text": "a", "prompt": "a"}`. A field that is mapped to None is dropped.
    """
    written_names = tuple(row)
    names = canonical_names(where, written_names)
    if names != written_names:
        row = dict(zip(names, row.values(), strict=True))
    if not columns:
        return row

    replaced_names = _with_aliases(tuple(columns))
    result = {name: value for name, value in row.items() if fold_name(name) not in replaced_names}
    for field, column in columns.items():
        cells = [cell_at(row, path) for path in column_paths(column)]
        if any(cell is not None for cell in cells):
            result[field] = option_list(cells) if isinstance(column, list | tuple) else cells[0]
    return result


@lru_cache(maxsize=64)
def _with_aliases(fields: tuple[str, ...]) -> set[str]:
    names = set(fields)
    for aliases in ALIAS_GROUPS:
        if any(field in aliases for field in fields):
            names.update(aliases)
    return names
