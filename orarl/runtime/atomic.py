"""Writing files and folders so that a reader, or a restart, sees the old one or the whole new one."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orarl.errors import RunError
from orarl.runtime.redaction import redact

PARTIAL = ".partial"


def to_json(value: Any, indent: int | None = None, as_written: bool = False) -> str:
    """Strict JSON: NumPy values become plain ones, and non-finite numbers null. Secrets stay only if `as_written`."""
    return json.dumps(
        plain(value, as_written), indent=indent, ensure_ascii=False, default=lambda other: plain(str(other), as_written)
    )


def plain(value: Any, as_written: bool = False) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value if as_written else redact(value)
    if isinstance(value, dict):
        return {plain(str(key), as_written): plain(item, as_written) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, as_written) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def new_file(path: Path, own: str = "") -> Iterator[Path]:
    """A name to write under. If the block ends well, that file replaces `path`. `own` tells several writers apart."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + own + PARTIAL)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_lines(path: Path, rows: Iterable[Any], as_written: bool = False) -> None:
    write_text(path, "".join(to_json(row, as_written=as_written) + "\n" for row in rows))


@contextmanager
def writing(path: Path, remedy: str) -> Iterator[None]:
    """Turn a failed write, as on a full disk, into a message that names the file and the remedy."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. {remedy}") from error


@contextmanager
def _cleared(partial: Path) -> Iterator[Path]:
    """Remove what is under this name, before the block and after it."""
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A place to fill. If the block ends well and made it, it replaces `path`."""
    with _cleared(path.with_name(path.name + PARTIAL)) as partial:
        yield partial
        if partial.exists():
            remove_folder(path)
            partial.rename(path)


@contextmanager
def new_files(path: Path) -> Iterator[Path]:
    """A place to fill. If the block ends well, each file replaces the one of its name in `path`; others there stay."""
    # A folder that is there may be on another disk than its parent, and a move to it could stop halfway.
    with _cleared(path.with_name(path.name + PARTIAL)) as beside, _cleared(path / PARTIAL) as inside:
        partial = inside if path.is_dir() else beside
        yield partial
        if partial.exists() and not path.exists():
            partial.rename(path)
        for file in [file for file in partial.rglob("*") if file.is_file()]:
            target = path / file.relative_to(partial)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    doomed = path.with_name(f"{path.name}.old{PARTIAL}")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))
