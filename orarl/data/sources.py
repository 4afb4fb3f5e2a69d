"""What `data.train_files` may name: a file, a glob, a folder, a Hugging Face data set, or generated rows."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orarl.data import generated, limits
from orarl.data.columns import PROBLEM_KEYS, SHOWN_KEYS, by_folded_name, cell_at, column_paths, folded, renamed
from orarl.data.readers.files import READERS, file_rows
from orarl.data.readers.hub import HUB, dataset_name, dataset_rows, has_no_splits, is_saved_dataset
from orarl.data.readers.memory import memory_rows
from orarl.data.readers.text_files import kind_of
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief
from orarl.plugins import INLINE, Inline

CANARY = "*.canary.jsonl"  # what orarl.prepare holds out
UNREAD = {".xls", ".ods", ".arrow", ".feather", ".pkl"}  # tables in formats that we have no reader for
PACKED = {".gz", ".bz2", ".xz", ".zst", ".zip"}
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|held_?out)(?![a-z])", re.I)


def expand(source: str, key: str) -> list[str]:
    """A glob's or a folder's files, in name order. Anything else stands for itself. No data file is passed over."""
    path = Path(source)
    if source.startswith((HUB, generated.PREFIX, INLINE)) or path.is_file():
        return [source]
    if is_saved_dataset(path):
        return [HUB + source]
    if not path.is_dir() and not glob.has_magic(source):
        return [source]
    found = _visible(path.iterdir() if path.is_dir() else map(Path, glob.glob(source, recursive=True)))
    files = {file for file in found if _is_data(file)}
    for file in sorted(files):
        if kind_of(file) not in READERS:
            raise InputError(
                f"{key}={source} includes {file}, which we cannot read. Save it as one of {', '.join(READERS)}, or "
                "name only the files that you mean."
            )
    for file in (file for folder in found if folder.is_dir() for file in _inside(folder)):
        if _is_data(file) and file not in files:
            raise InputError(
                f"{key}={source} would leave out {file}, which is in a subfolder. Name the files that you mean, as "
                "in 'FOLDER/*.jsonl', or with subfolders 'FOLDER/**/*.jsonl'."
            )
    if not files:
        raise InputError(f"{key}={source} holds no file that ends in {', '.join(READERS)}. Check the path.")
    return sorted(map(str, files))


def _visible(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not path.name.startswith((".", "~$"))]


def _inside(folder: Path) -> Iterator[Path]:
    for path in _visible(folder.iterdir()):
        yield from _inside(path) if path.is_dir() and not path.is_symlink() else [path]


def _is_data(path: Path) -> bool:
    suffix = (Path(path.stem) if path.suffix.lower() in PACKED else path).suffix.lower()
    return (suffix in READERS or suffix in UNREAD) and not path.match("*.manifest.json") and path.is_file()


def training_files(source: str, validation: Iterable[str]) -> list[str]:
    """`expand`, with nothing that is held out. A file that the user names by itself is the user's choice."""
    key = "data.train_files"
    names = expand(source, key)
    held_out = [name for other in validation for name in expand(other, "data.val_files")]
    for name in filter(has_no_splits, names):
        if any(has_no_splits(other) and _same(dataset_name(name), dataset_name(other)) for other in held_out):
            raise InputError(
                f"{key} and data.val_files both name {dataset_name(name)}, which is one saved Dataset with no splits. "
                "Split it with train_test_split, and save that."
            )
    if names in ([source], [HUB + source]):
        return names
    names = [name for name in names if not Path(name).match(CANARY)] or names
    for name in names:
        if any(_same(name, other) for other in held_out):
            raise InputError(f"{key}={source} includes {name}, which is also for validation. Narrow it.")
        words = {word.lower() for word in _HELD_OUT.findall(os.path.relpath(name, _fixed_part(source)))}
        if words - {word.lower() for word in _HELD_OUT.findall(os.path.relpath(source, _fixed_part(source)))}:
            raise InputError(
                f"{key}={source} includes {name}, whose name says that it is held out. Narrow it, or to train on that "
                "file, list it by name."
            )
    return names


def _same(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def _fixed_part(source: str) -> Path:
    """The folder that a glob starts in."""
    return next(path for path in (Path(source), *Path(source).parents) if path.is_dir())


def raw_rows(name: str, key: str, config: DataConfig, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of one thing that `expand` gave. `key` is the setting that named it."""
    if name.startswith(generated.PREFIX):
        rows = generated.generated_rows(name, split)
    elif isinstance(name, Inline):
        rows = memory_rows(name, key)
    elif name.startswith(INLINE):
        raise InputError(f"{key}={name} were records in a Python call. Pass them again, or name a file.")
    else:
        rows = dataset_rows(name, key, split) if name.startswith(HUB) else file_rows(Path(name), key, config)
    row = None
    for where, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{where}: {brief(row)} is not a row. Write an object with named fields.")
        limits.check_nesting(where, row)
        yield where, row
    if row is None:
        raise InputError(f"{key}: {name} has no rows.")


def read_rows(name: str, key: str, config: DataConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """The same, with our field names."""
    return ((where, mapped_row(where, row, config.columns)) for where, row in raw_rows(name, key, config, "train"))


def mapped_row(where: str, row: dict[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Give a row our field names, and None for the NaN that pandas writes for a missing value."""
    row = renamed(where, row, columns)
    for value in row.values():
        if value != value:
            return {name: value if value == value else None for name, value in row.items()}
    return row


def columns_in_use(
    name: str, rows: Iterable[tuple[str, dict[str, Any]]], columns: Mapping[str, Any], predicting: bool
) -> dict[str, Any]:
    """Check that the file has each mapped column, and return the part of the mapping that applies to it.

    A file to predict needs only the columns that reach the prompt, and may have those under our own names.
    """
    unseen = {(field, path) for field, column in columns.items() for path in column_paths(column)}
    names: dict[str, None] = {}
    for _, row in rows:
        names |= dict.fromkeys((*getattr(row, "columns", ()), *row))
        header = by_folded_name(names)
        unseen = {(field, path) for field, path in unseen if folded(path) not in header and cell_at(row, path) is None}
        if not unseen:
            break
    header = by_folded_name(names)
    for field, path in sorted(unseen):
        has_our_name = any(alias in header for alias in (PROBLEM_KEYS if field in PROBLEM_KEYS else (field,)))
        if not predicting or (field in SHOWN_KEYS and not has_our_name):
            advice = f" To read its own {field}, set data.columns.{field}={field}." if field in header else ""
            raise InputError(
                f"data.columns.{field}={path}: {name} has no such column, only {brief(list(names), 200)}.{advice}"
            )
    absent = {field for field, _ in unseen}
    return {field: column for field, column in columns.items() if field not in absent}
