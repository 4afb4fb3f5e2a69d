"""What no real row, image or clip comes near. Input past these is refused before it can exhaust time or memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from orarl.errors import InputError

ROW_CHARACTERS = 64_000_000  # of a line of JSONL, or a row of a table
TEXT_CHARACTERS = 4_000_000  # of one prompt, answer or oracle
JSON_FILE_BYTES = 1_000_000_000  # it is read whole
ROW_GROUP_BYTES = 8_000_000_000  # of Parquet, unpacked
EXPANSION = 100  # times its size on disk that a whole Parquet file may unpack to, once it is past that limit
PACKED_BYTES = 500_000_000  # the same limit for gzip and for a workbook
NESTING = 100
PIXELS = 250_000_000  # of an image, a frame or a mask
CLIP_SECONDS = 24 * 3600
CLIP_FRAMES = 6_000_000
_PLAIN = frozenset((str, int, float, bool, type(None)))


def lines(file: IO[str], name: object) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_CHARACTERS + 1), ""), 1):
        if len(line) > ROW_CHARACTERS:
            raise InputError(f"{name} line {number} is over the limit of {ROW_CHARACTERS:,} characters. Split it.")
        yield line


def check_unpacked(path: Path, size: int) -> None:
    if size > max(PACKED_BYTES, EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to more than {EXPANSION} times its size, and is over the limit of {PACKED_BYTES:,} bytes "
            "for such a file. Unpack it yourself."
        )


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested past the limit of {NESTING} levels. Flatten it.")


def check_nesting(where: str, row: dict[str, Any]) -> None:
    if _PLAIN.issuperset(map(type, row.values())):
        return
    level: list[Any] = [row]
    for _ in range(NESTING):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise too_deep(where)


def check_text(where: str, name: str, value: Any) -> None:
    """The limit holds for all the text in a value, however it is nested."""
    if _characters(value) > TEXT_CHARACTERS:
        raise InputError(f"{where}: its {name} is over the limit of {TEXT_CHARACTERS:,} characters. Cut it.")


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_characters, (*value, *value.values())))
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return 1


def check_pixels(width: int, height: int) -> None:
    if width * height > PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {PIXELS:,} pixels; scale it down")
