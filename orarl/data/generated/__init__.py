"""Data sets that are made, not read: `generated:NAME` or `generated:NAME:ROWS`. They are the same on every machine."""

import re
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from orarl.data.generated import linear_algebra, shapes, timelines
from orarl.errors import InputError

PREFIX = "generated:"
DEFAULT, EPISODES = PREFIX + "timelines", PREFIX + "episodes"
# For each: a split's records, and how many of them each split takes by default.
GENERATORS: dict[str, tuple[Callable[[str], Iterator[dict[str, Any]]], dict[str, int]]] = {
    "timelines": (timelines.rows, timelines.SIZES),
    "shapes": (shapes.rows, {"train": 48, "val": 48}),
    "linear_algebra": (linear_algebra.rows, {"train": 1300, "val": 78}),
    "episodes": (
        lambda split: ({"prompt": ""} for _ in count()),
        {"train": 256, "val": 32},
    ),  # an environment speaks first
}


def generated_rows(name: str, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    match = re.fullmatch(rf"{PREFIX}({'|'.join(GENERATORS)})(?::([1-9]\d*))?", name)
    if match is None:
        raise InputError(f"data.{split}_files={name}: write {PREFIX}NAME[:ROWS], with one of {', '.join(GENERATORS)}.")
    rows, sizes = GENERATORS[match[1]]
    wanted, number = int(match[2] or sizes[split]), 0
    for number, row in enumerate(islice(rows(split), wanted), 1):
        yield f"{PREFIX}{match[1]} {split} row {number}", row
    if number < wanted:
        raise InputError(f"data.{split}_files={name}: it has only {number} records. Ask for fewer.")
