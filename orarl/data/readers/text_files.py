"""Open a text file, which may be compressed with gzip."""

import gzip
import zlib
from pathlib import Path
from typing import IO

from orarl.data import limits
from orarl.errors import InputError

READ_BLOCK_BYTES = 16 * 2**20


def kind_of(path: Path) -> str:
    """Return the suffix that tells a file's format, in lower case, such as `.jsonl` or `.jsonl.gz`."""
    num_suffixes = 2 if _is_gzip(path) else 1
    return "".join(path.suffixes[-num_suffixes:]).lower()


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file to read its text. A gzip file is first checked to be whole, and to be within the limits."""
    if not _is_gzip(path):
        return path.open(encoding=encoding)
    unpacked_size(path)
    return gzip.open(path, "rt", encoding=encoding)


def unpacked_size(path: Path) -> int:
    """Return the size of a file's content in bytes, and refuse a gzip file that is damaged or over the limit."""
    if not _is_gzip(path):
        return path.stat().st_size

    # A gzip file does not state its size reliably, so it is unpacked to measure it.
    size = 0
    try:
        with gzip.open(path) as file:
            while block_size := len(file.read(READ_BLOCK_BYTES)):
                size += block_size
                limits.check_unpacked_size(path, size)
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
    return size


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
