"""Limits that no real row, image or clip comes near. Input past them is refused before it exhausts time or memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from orarl.errors import InputError

ROW_CHARACTERS = 64_000_000  # in a line of JSONL, or a row of a table
TEXT_CHARACTERS = 4_000_000  # in one prompt, answer or oracle
JSON_FILE_BYTES = 1_000_000_000  # a .json file is read whole
NESTING = 100  # levels of lists and objects in a row

ROW_GROUP_BYTES = 8_000_000_000  # in a row group of Parquet, unpacked
PACKED_BYTES = 500_000_000  # in a gzip file or a workbook, unpacked
# A whole file may unpack to more than those two, if that is at most this many times its size on disk.
EXPANSION = 100

PIXELS = 250_000_000  # in an image, a frame or a mask
CLIP_SECONDS = 24 * 3600
CLIP_FRAMES = 6_000_000

_SCALAR_TYPES = frozenset((str, int, float, bool, type(None)))


def read_lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yield a file's lines, and refuse one that is over the limit without reading all of it."""
    line_number = 0
    while line := file.readline(ROW_CHARACTERS + 1):
        line_number += 1
        if len(line) > ROW_CHARACTERS:
            raise InputError(f"{path} line {line_number} is over the limit of {ROW_CHARACTERS:,} characters. Split it.")
        yield line


def check_unpacked_size(path: Path, unpacked_bytes: int) -> None:
    """Refuse a compressed file that unpacks to far more than its size."""
    if unpacked_bytes > max(PACKED_BYTES, EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to more than {EXPANSION} times its size, and is over the limit of {PACKED_BYTES:,} bytes "
            "for such a file. Unpack it yourself."
        )


def nesting_error(where: str) -> InputError:
    """Return the error for a row that is nested too deeply."""
    return InputError(f"{where} is nested past the limit of {NESTING} levels. Flatten it.")


def check_nesting(where: str, row: dict[str, Any]) -> None:
    """Refuse a row that is nested so deeply that code which recurses into it could overflow the stack."""
    if _SCALAR_TYPES.issuperset(map(type, row.values())):  # most rows are flat, and this runs for every one
        return
    containers: list[Any] = [row]
    for _ in range(NESTING):
        inner_containers = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            for item in items:
                if isinstance(item, dict | list):
                    inner_containers.append(item)
        if not inner_containers:
            return
        containers = inner_containers
    raise nesting_error(where)


def check_text(where: str, name: str, value: Any) -> None:
    """Refuse the field `name` if all the text in its value, however it is nested, is over the limit."""
    if _count_characters(value) > TEXT_CHARACTERS:
        raise InputError(f"{where}: its {name} is over the limit of {TEXT_CHARACTERS:,} characters. Cut it.")


def _count_characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_count_characters, value.keys())) + sum(map(_count_characters, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count_characters, value))
    return 1


def check_pixels(width: int, height: int) -> None:
    """Raise `ValueError` for an image or a frame that is over the limit. The caller adds the file's name."""
    if width * height > PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {PIXELS:,} pixels; scale it down")


def check_clip_length(seconds: float, num_frames: int) -> None:
    """Raise `ValueError` for a clip that is over the limit. The caller adds the file's name."""
    if seconds > CLIP_SECONDS or num_frames > CLIP_FRAMES:
        raise ValueError(f"it is over the limit of {CLIP_SECONDS // 3600} hours or {CLIP_FRAMES:,} frames; cut it")
