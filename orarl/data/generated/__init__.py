"""Data sets that are generated, and named `generated:NAME` or `generated:NAME:ROWS`.

Their rows are the same on every machine and in every release, since a resumed run generates them again.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from orarl.data.generated import linear_algebra, shapes, timelines
from orarl.errors import InputError

PREFIX = "generated:"
DEFAULT = PREFIX + "timelines"
EPISODES = PREFIX + "episodes"


class GeneratedDataset(NamedTuple):
    """A generator of each split's rows, and how many of them a split has by default."""

    rows: Callable[[str], Iterator[dict[str, Any]]]
    default_sizes: dict[str, int]


def _empty_prompts(split: str) -> Iterator[dict[str, Any]]:
    """Yield records for an environment, which supplies the first message itself."""
    while True:
        yield {"prompt": ""}


DATASETS = {
    "timelines": GeneratedDataset(timelines.rows, timelines.SIZES),
    "shapes": GeneratedDataset(shapes.rows, {"train": 48, "val": 48}),
    "linear_algebra": GeneratedDataset(linear_algebra.rows, {"train": 1300, "val": 78}),
    "episodes": GeneratedDataset(_empty_prompts, {"train": 256, "val": 32}),
}
_SOURCE = re.compile(rf"{PREFIX}(?P<name>\w+)(?::(?P<size>[1-9]\d*))?")


def generated_rows(source: str, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the rows of a `generated:` source for the split `train` or `val`, each with where it is."""
    match = _SOURCE.fullmatch(source)
    if match is None or match["name"] not in DATASETS:
        raise InputError(f"data.{split}_files={source}: write {PREFIX}NAME[:ROWS], with one of {', '.join(DATASETS)}.")
    name = match["name"]
    dataset = DATASETS[name]
    size = int(match["size"]) if match["size"] else dataset.default_sizes[split]

    num_rows = 0
    for row in islice(dataset.rows(split), size):
        num_rows += 1
        yield f"{PREFIX}{name} {split} row {num_rows}", row
    if num_rows < size:
        raise InputError(f"data.{split}_files={source}: it has only {num_rows} records. Ask for fewer.")
