"""Open a text file, which may be packed with gzip."""

import gzip
import zlib
from pathlib import Path
from typing import IO

from orarl.data import limits
from orarl.errors import InputError


def kind_of(path: Path) -> str:
    """Its ending, such as `.jsonl` or `.jsonl.gz`."""
    return "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()


def open_text(path: Path, encoding: str) -> IO[str]:
    if path.suffix.lower() != ".gz":
        return path.open(encoding=encoding)
    unpacked_size(path)
    return gzip.open(path, "rt", encoding=encoding)


def unpacked_size(path: Path) -> int:
    """A packed file does not state it, so it is unpacked once to see."""
    if path.suffix.lower() != ".gz":
        return path.stat().st_size
    size = 0
    try:
        with gzip.open(path) as file:
            while part := len(file.read(2**24)):
                limits.check_unpacked(path, size := size + part)
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
    return size
