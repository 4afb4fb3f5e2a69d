"""Expand a glob or a folder in `data.train_files` or `data.val_files` into files, and keep held-out ones out."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from orarl.data import generated
from orarl.data.readers.files import READERS
from orarl.data.readers.hub import HUB, dataset_name, has_no_splits, is_saved_dataset
from orarl.data.readers.text_files import kind_of
from orarl.errors import InputError
from orarl.plugins import INLINE

# `orarl.prepare` writes these beside a training file.
CANARY = "*.canary.jsonl"
REPORT_PATTERN = "*.manifest.json"

UNREADABLE_SUFFIXES = {".xls", ".ods", ".arrow", ".feather", ".pkl"}  # tables that we have no reader for
COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zip"}
HIDDEN_PREFIXES = (".", "~$")  # the second is of Excel's lock files
_HELD_OUT_WORD = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval|held_?out)(?![a-z])", re.I)


def expand(source: str, key: str) -> list[str]:
    """Return the data files of a glob or a folder, in name order. Any other source stands for itself.

    No data file is left out in silence: one that cannot be read, or that lies in a subfolder, is an error. `key` is the
    setting that named the source.
    """
    path = Path(source)
    if source.startswith((HUB, generated.PREFIX, INLINE)) or path.is_file():
        return [source]
    if is_saved_dataset(path):
        return [HUB + source]
    if path.is_dir():
        matches = _without_hidden(path.iterdir())
    elif glob.has_magic(source):
        matches = _without_hidden(Path(name) for name in glob.glob(source, recursive=True))
    else:
        return [source]  # its reader reports that it is missing

    files = {match for match in matches if _is_data_file(match)}
    suffixes = ", ".join(READERS)
    for file in sorted(files):
        if kind_of(file) not in READERS:
            raise InputError(
                f"{key}={source} includes {file}, which we cannot read. Save it as one of {suffixes}, or "
                "name only the files that you mean."
            )
    for file in _files_in_folders(matches):
        if _is_data_file(file) and file not in files:
            raise InputError(
                f"{key}={source} would leave out {file}, which is in a subfolder. Name the files that you mean, as "
                "in 'FOLDER/*.jsonl', or with subfolders 'FOLDER/**/*.jsonl'."
            )
    if not files:
        raise InputError(f"{key}={source} holds no file that ends in {suffixes}. Check the path.")
    return sorted(str(file) for file in files)


def _without_hidden(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not path.name.startswith(HIDDEN_PREFIXES)]


def _files_in_folders(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files at any depth in those of the paths that are folders. Links inside them are not followed."""
    for folder in paths:
        if not folder.is_dir():
            continue
        for child in _without_hidden(folder.iterdir()):
            if child.is_dir() and not child.is_symlink():
                yield from _files_in_folders([child])
            else:
                yield child


def _is_data_file(path: Path) -> bool:
    """Return whether the file's name says that it holds records, whether or not we can read its format."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSED_SUFFIXES:
        suffix = Path(path.stem).suffix.lower()
    if suffix not in READERS and suffix not in UNREADABLE_SUFFIXES:
        return False
    return not path.match(REPORT_PATTERN) and path.is_file()


def training_files(source: str, validation_sources: Iterable[str]) -> list[str]:
    """Expand a training source, and make sure that a glob or a folder takes in nothing that is held out.

    Canaries are left out, and other held-out files are an error. A file that is named by itself is the user's choice.
    """
    names = expand(source, "data.train_files")
    validation_names: list[str] = []
    for validation_source in validation_sources:
        validation_names += expand(validation_source, "data.val_files")

    for name in names:
        _check_dataset_is_not_both_splits(name, validation_names)
    if names in ([source], [HUB + source]):
        return names

    without_canaries = [name for name in names if not Path(name).match(CANARY)]
    if without_canaries:  # a glob that matches only canaries asks for them
        names = without_canaries
    for name in names:
        _check_is_not_held_out(name, source, validation_names)
    return names


def _check_dataset_is_not_both_splits(name: str, validation_names: list[str]) -> None:
    if not has_no_splits(name):
        return
    folder = dataset_name(name)
    for other in validation_names:
        if has_no_splits(other) and _is_same_file(folder, dataset_name(other)):
            raise InputError(
                f"data.train_files and data.val_files both name {folder}, which is one saved Dataset with no splits. "
                "Split it with train_test_split, and save that."
            )


def _check_is_not_held_out(name: str, source: str, validation_names: list[str]) -> None:
    """Refuse a validation file, and a file with a word such as `test` in its name that the glob did not ask for."""
    if any(_is_same_file(name, other) for other in validation_names):
        raise InputError(f"data.train_files={source} includes {name}, which is also for validation. Narrow it.")
    root = _glob_root(source)
    if _held_out_words(name, root) - _held_out_words(source, root):
        raise InputError(
            f"data.train_files={source} includes {name}, whose name says that it is held out. Narrow it, or to train "
            "on that file, list it by name."
        )


def _held_out_words(path: str, root: Path) -> set[str]:
    relative_path = os.path.relpath(path, root)
    return {word.lower() for word in _HELD_OUT_WORD.findall(relative_path)}


def _glob_root(source: str) -> Path:
    """Return the folder in which a glob starts. A folder is its own root."""
    path = Path(source)
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _is_same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
