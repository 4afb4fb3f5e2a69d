"""The entries of `data.train_files` and `data.val_files`.

An entry is the name of a source, or a mapping with that name as its `path`, and settings that hold for it alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from orarl.errors import InputError, brief, suggest
from orarl.types import SourceSettings

Entry = str | dict[str, Any]

ENTRY_KEYS = ("path", *SourceSettings._fields)
# The values that these settings take, in an entry and under `data.` alike.
CHOICES = {
    "label_kind": ("letter", "option_text", "index", "index_from_1", "accepted", "json"),
    "closing_turn": ("reply", "start"),
}
COLUMN_MAPPING_FORM = "one column or dotted path for each field, or null; only options take a list"


def check_entry(entry: Any, key: str, normalizers: Mapping[str, Callable[[Any], Any]]) -> Entry:
    """Check an entry of the setting `key`, and return it with its settings in a fixed order, and none that is null.

    `normalizers` maps a setting's name to a function that is applied to its value, as to make a path absolute.
    """
    if isinstance(entry, str) and entry:
        return normalizers["path"](entry)
    if not isinstance(entry, dict) or entry.get("path") is None:
        raise InputError(f"{key}: {brief(entry)} names no file. Write a name, or {{path: NAME, task: ...}}.")

    settings = {name: value for name, value in entry.items() if value is not None}
    path = settings["path"]
    for name, value in settings.items():
        if name not in ENTRY_KEYS:
            suggestion = suggest(str(name), ENTRY_KEYS)
            raise InputError(f"{key}: a source has no setting {name}.{suggestion} Use {', '.join(ENTRY_KEYS)}.")
        is_valid, expected = _check_setting(name, value)
        if not is_valid:
            raise InputError(f"{key}: the {name} of {path} is {brief(value)}. Use {expected}.")
    if "weight" in settings and key == "data.val_files":
        raise InputError(f"{key}: {path} has a weight, but every validation record counts once. Remove it.")

    result = {name: settings[name] for name in ENTRY_KEYS if name in settings}
    for name, value in result.items():
        if name in normalizers:
            result[name] = normalizers[name](value)
    return result


def _check_setting(name: str, value: Any) -> tuple[bool, str]:
    """Return whether the value fits the entry's setting, and the words for what does fit."""
    if name == "columns":
        return is_column_mapping(value), COLUMN_MAPPING_FORM
    if name in CHOICES:
        return value in CHOICES[name], f"one of {', '.join(CHOICES[name])}"
    if name == "imitate_answers":
        return isinstance(value, bool), "true or false"
    # `type` is used for numbers, because `isinstance` would take true for one.
    if name == "weight":
        return type(value) in (int, float) and 0 < value < math.inf, "a number above 0"
    if name == "max_new_tokens":
        return type(value) is int and value > 0, "a whole number above 0"
    if name == "reward" and isinstance(value, list) and value:
        return all(_is_text(item) for item in value), "text"
    return _is_text(value), "text"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def is_column_mapping(columns: Any) -> bool:
    """Return whether the value has the form that `COLUMN_MAPPING_FORM` describes."""
    if not isinstance(columns, dict):
        return False
    return all(_is_valid_column(field, column) for field, column in columns.items())


def _is_valid_column(field: str, column: Any) -> bool:
    if not isinstance(column, list | tuple):
        return column is None or isinstance(column, str | int)
    if field != "options" or not column:
        return False
    return all(isinstance(name, str | int) for name in column)


def column_pairs(columns: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Return a mapping of columns as pairs, which can be hashed."""
    return tuple((field, tuple(column) if isinstance(column, list) else column) for field, column in columns.items())


def path_of(entry: Entry) -> str:
    """Return the file, glob, folder or data set that an entry names."""
    return entry if isinstance(entry, str) else entry["path"]


def name_of(entry: Entry) -> str:
    """Return an entry's `name`, or else the name of its file without the extension."""
    return _given_name(entry) or PurePath(path_of(entry).removesuffix(".gz")).stem


def _given_name(entry: Entry) -> str | None:
    return None if isinstance(entry, str) else entry.get("name")


def settings_of_entries(entries: Sequence[Entry]) -> list[SourceSettings]:
    """Return each entry's settings, under the name that `distinct_names` gives it. A bare path has neither."""
    result = []
    for entry, name in zip(entries, distinct_names(entries), strict=True):
        if isinstance(entry, str):
            result.append(SourceSettings())
            continue
        settings = {key: value for key, value in entry.items() if key != "path"}
        settings["name"] = name
        settings["reward"] = tuple(entry.get("reward", ()))
        settings["columns"] = column_pairs(dict(entry.get("columns", ())))
        result.append(SourceSettings(**settings))
    return result


def distinct_names(entries: Sequence[Entry]) -> list[str]:
    """Return a name for each entry, such that unnamed entries for different files get different names.

    For example, `en/train.jsonl`, `de/train.jsonl` and `extra.jsonl` are named `en/train`, `de/train` and `extra`.
    """
    names = [name_of(entry) for entry in entries]
    paths = [PurePath(path_of(entry)) for entry in entries]

    indices_by_stem: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        if not _given_name(entry):
            indices_by_stem.setdefault(names[index], []).append(index)

    for stem, indices in indices_by_stem.items():
        files = {paths[index] for index in indices}
        if len(files) > 1:
            names_by_file = _disambiguate(files, stem)
            for index in indices:
                names[index] = names_by_file[paths[index]]
    return names


def _disambiguate(files: set[PurePath], stem: str) -> dict[PurePath, str]:
    """Name files that share a stem by the shortest ends of their paths that tell them all apart."""
    max_depth = max(len(file.parts) for file in files)
    for depth in range(1, max_depth + 1):
        for with_extension in (False, True):
            names = {}
            for file in files:
                folders = file.parts[-depth:-1]
                file_name = file.name if with_extension else stem
                names[file] = "/".join([*folders, file_name])
            if len(set(names.values())) == len(files):
                return names
    return {file: str(file) for file in files}
