"""Write files and folders atomically: a reader, or a restart, sees either the old one or the whole new one."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orarl.errors import RunError
from orarl.redaction import redact
from orarl.runtime.python_values import to_python

PARTIAL = ".partial"  # ends the name of anything that is not complete


def to_json(value: Any, indent: int | None = None, as_written: bool = False) -> str:
    """Return a value as strict JSON. Secrets are hidden, unless `as_written` is set."""

    def as_text(unknown: Any) -> str:
        return to_plain(str(unknown), as_written)

    return json.dumps(to_plain(value, as_written), indent=indent, ensure_ascii=False, default=as_text)


def to_plain(value: Any, as_written: bool = False) -> Any:
    """Return a value with Python's types for NumPy's, and None for non-finite numbers. Secrets are as in `to_json`."""
    value = to_python(value)
    if isinstance(value, str):
        return value if as_written else redact(value)
    if isinstance(value, dict):
        return {to_plain(str(key), as_written): to_plain(item, as_written) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, as_written) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_text(path: Path, text: str) -> None:
    """Replace a file's content with this text, in UTF-8."""
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_lines(path: Path, rows: Iterable[Any], as_written: bool = False) -> None:
    """Replace a file's content with these rows, as JSON Lines."""
    write_text(path, "".join(to_json(row, as_written=as_written) + "\n" for row in rows))


@contextmanager
def reporting_write_errors(path: Path, remedy: str) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a `RunError` that names the file and the remedy."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. {remedy}") from error


@contextmanager
def new_file(path: Path, writer_suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path`.

    Processes that may write the same file at once each pass a different `writer_suffix`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + writer_suffix + PARTIAL)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a folder. If the block creates that folder and succeeds, it replaces `path`."""
    with _scratch_path(path.with_name(path.name + PARTIAL)) as partial:
        yield partial
        if partial.exists():
            remove_folder(path)
            partial.rename(path)


@contextmanager
def new_files(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a folder. If the block succeeds, its files move into `path`, whose others stay."""
    with _scratch_path(path.with_name(path.name + PARTIAL)) as beside, _scratch_path(path / PARTIAL) as inside:
        # An existing folder may be on another disk than its parent, and a move between disks could stop halfway.
        partial = inside if path.is_dir() else beside
        yield partial
        if partial.exists() and not path.exists():
            partial.rename(path)
            return
        files = [file for file in partial.rglob("*") if file.is_file()]
        for file in files:
            target = path / file.relative_to(partial)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


def remove_folder(path: Path) -> None:
    """Remove a folder if it exists. It is renamed first, so that a kill cannot leave half of it under its name."""
    renamed = path.with_name(f"{path.name}.old{PARTIAL}")
    shutil.rmtree(renamed, ignore_errors=True)
    if path.exists():
        path.rename(renamed)
        shutil.rmtree(renamed)


@contextmanager
def _scratch_path(path: Path) -> Iterator[Path]:
    """Yield `path`, and remove any folder there both before the block and after it."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
