"""An entry of `data.train_files` or `data.val_files`: a name, or a mapping with that `path` and settings of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from orarl.errors import InputError, brief, suggest
from orarl.types import SourceSettings

Entry = str | dict[str, Any]
KEYS = "path", *SourceSettings._fields
LABEL_SETTINGS = "letter", "option_text", "index", "index_from_1", "accepted", "json"
CHOICES = {"label_kind": LABEL_SETTINGS, "closing_turn": ("reply", "start")}


def checked(entry: Any, key: str, forms: Mapping[str, Callable[[Any], Any]]) -> Entry:
    """`forms` gives the value of each of these keys its usual form."""
    if isinstance(entry, str) and entry:
        return forms["path"](entry)
    if not isinstance(entry, dict) or entry.get("path") is None:
        raise InputError(f"{key}: {brief(entry)} names no file. Write a name, or {{path: NAME, task: ...}}.")
    own = {name: value for name, value in entry.items() if value is not None}
    for name, value in own.items():
        if name not in KEYS:
            raise InputError(f"{key}: a source has no setting {name}.{suggest(str(name), KEYS)} Use {', '.join(KEYS)}.")
        if wanted := _wanted(name, value):
            raise InputError(f"{key}: the {name} of {own['path']} is {brief(value)}. Use {wanted}.")
    if "weight" in own and key == "data.val_files":
        raise InputError(f"{key}: {own['path']} has a weight, but every validation record counts once. Remove it.")
    return {name: forms[name](own[name]) if name in forms else own[name] for name in KEYS if name in own}


def check_columns(columns: Any) -> str | None:
    """Say what a mapping of columns should be, if it is not that."""
    if isinstance(columns, dict) and all(_names_columns(field, column) for field, column in columns.items()):
        return None
    return "one column or dotted path for each field, or null; only options take a list"


def _names_columns(field: str, column: Any) -> bool:
    if isinstance(column, list | tuple):
        return field == "options" and bool(column) and all(isinstance(name, str | int) for name in column)
    return column is None or isinstance(column, str | int)


def _wanted(name: str, value: Any) -> str | None:
    if name == "columns":
        return check_columns(value)
    if name in CHOICES:
        return None if value in CHOICES[name] else f"one of {', '.join(CHOICES[name])}"
    if name == "imitate_answers":
        return None if isinstance(value, bool) else "true or false"
    if name == "weight":
        return None if type(value) in (int, float) and 0 < value < math.inf else "a number above 0"
    if name == "max_new_tokens":
        return None if type(value) is int and value > 0 else "a whole number above 0"
    texts = value if name == "reward" and isinstance(value, list) and value else [value]
    return None if all(isinstance(text, str) and text for text in texts) else "text"


def path_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry["path"]


def own_of(entry: Entry) -> SourceSettings:
    """A source with settings is named after its file, unless it has a name."""
    if isinstance(entry, str):
        return SourceSettings()
    own = SourceSettings(**{name: value for name, value in entry.items() if name != "path"})
    return own._replace(name=name_of(entry), reward=tuple(own.reward), columns=column_pairs(dict(own.columns)))


def column_pairs(columns: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Write a mapping of columns in a form that can be hashed."""
    return tuple((field, tuple(column) if isinstance(column, list) else column) for field, column in columns.items())


def name_of(entry: Entry) -> str:
    named = entry.get("name") if isinstance(entry, dict) else None
    return named or PurePath(path_of(entry).removesuffix(".gz")).stem


def owns_of(entries: Sequence[Entry]) -> list[SourceSettings]:
    """Give each entry's settings, under its name among these entries."""
    pairs = zip(entries, names_of(entries), strict=True)
    return [SourceSettings() if isinstance(entry, str) else own_of(entry)._replace(name=name) for entry, name in pairs]


def names_of(entries: Sequence[Entry]) -> list[str]:
    """Name the entries. Files with one stem get as many of their folders as tell them apart, or their whole path."""
    names = [name_of(entry) for entry in entries]
    paths = [PurePath(path_of(entry)) for entry in entries]
    unnamed = [place for place, entry in enumerate(entries) if isinstance(entry, str) or not entry.get("name")]
    for stem in {names[place] for place in unnamed}:
        places = [place for place in unnamed if names[place] == stem]
        files = {paths[place] for place in places}
        if len(files) > 1:
            distinct = _distinct_names(files, stem)
            for place in places:
                names[place] = distinct[paths[place]]
    return names


def _distinct_names(files: set[PurePath], stem: str) -> dict[PurePath, str]:
    for depth in range(1, max(len(file.parts) for file in files) + 1):
        for with_extension in (False, True):
            names = {file: "/".join([*file.parts[-depth:-1], file.name if with_extension else stem]) for file in files}
            if len(set(names.values())) == len(files):
                return names
    return {file: str(file) for file in files}
