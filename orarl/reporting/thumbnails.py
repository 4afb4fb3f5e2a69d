"""Make small JPEG images of the frames that the model saw. A run folder holds no media, so they are decoded again."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from orarl.data.columns import rename_columns
from orarl.data.media.frames import decode
from orarl.data.readers.hub import HUB, dataset_rows
from orarl.data.readers.parquet import parquet_rows
from orarl.errors import InputError
from orarl.prompts.records.row_by_row import make_record
from orarl.reporting.runs import RunLog
from orarl.types import Media, Source

T = TypeVar("T")
MAX_MEDIA = 6  # images or videos of one prompt
MAX_FRAMES = 6  # of one video
LONGER_SIDE = 192  # pixels
JPEG_QUALITY = 70
COLUMNS_PREFIX = "data.columns."


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of the items, evenly spaced from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[index] for index in positions.round().astype(int)]


class EmbeddedMedia:
    """Finds media that a data file holds as bytes, by reading the rows that the page shows again.

    A row is named as in `samples/`, such as "clips.parquet row 17". Request all rows before the first look-up, so that
    each file is read once.
    """

    def __init__(self, run: RunLog) -> None:
        self.columns = {
            key.removeprefix(COLUMNS_PREFIX): column
            for key, column in run.settings.items()
            if key.startswith(COLUMNS_PREFIX)
        }
        self.requested: set[str] = set()
        self.rows_by_file: dict[str, dict[str, Any]] = {}

    def request(self, where: str) -> None:
        """Note that this row may be looked up."""
        self.requested.add(where)

    def source(self, where: str, media_index: int) -> Source:
        """Return the source of one of a row's images or videos. Raise `InputError` if it is no longer there."""
        file, _, _ = where.rpartition(" row ")
        if file not in self.rows_by_file:
            self.rows_by_file[file] = dict(self._read_requested_rows(file))
        row = self.rows_by_file[file].get(where)
        if row:
            record = make_record(where, rename_columns(where, row, self.columns), None, True, Path(file).parent)
            if media_index < len(record.media):
                return record.media[media_index].source
        raise InputError(f"{where} is gone")

    def _read_requested_rows(self, file: str) -> Iterable[tuple[str, Any]]:
        row_numbers = set()
        for where in self.requested:
            requested_file, _, row_number = where.rpartition(" row ")
            if requested_file == file:
                row_numbers.add(int(row_number))
        if file.startswith(HUB):
            return dataset_rows(file.removesuffix(" train"), "data.train_files", "train", row_numbers)
        if Path(file).is_file():
            return parquet_rows(Path(file), row_numbers)
        return ()


def make_thumbnails(
    where: str, media: Sequence[dict[str, Any]], box_times: Sequence[float], embedded: EmbeddedMedia
) -> list[dict[str, Any]]:
    """Return the time and the JPEG of some frames of a row's media, which are given as `samples/` describes them.

    If the label has boxes at `box_times`, the frames are those nearest to these times.
    """
    thumbnails = []
    for index, item in enumerate(media[:MAX_MEDIA]):
        source = item["source"]
        if source is None:
            source = _frames_that_were_seen(embedded.source(where, index), item)
        thumbnails += _item_thumbnails(item, source, box_times)
    return thumbnails


def _frames_that_were_seen(source: Source, item: dict[str, Any]) -> Source:
    """Of a video that is given as a list of frames, keep the frame for each of the item's times."""
    if not isinstance(source, tuple):
        return source
    frames = []
    for time in item["times"]:
        index = round(time / item["duration"] * len(source))
        frames.append(source[min(index, len(source) - 1)])
    return tuple(frames)


def _item_thumbnails(item: dict[str, Any], source: Any, box_times: Sequence[float]) -> list[dict[str, Any]]:
    is_video = bool(item["times"])
    all_times = np.array(item["times"] if is_video else [0.0])
    if box_times:
        candidates = sorted({int(abs(all_times - time).argmin()) for time in box_times})
    else:
        candidates = list(range(len(all_times)))
    indices = evenly_spaced(candidates, MAX_FRAMES)

    times = tuple(all_times[indices].tolist())
    if isinstance(source, list | tuple):
        source = tuple(source[index] for index in indices)
    height, width = (max(1, side * LONGER_SIDE // max(item["size"])) for side in item["size"])
    frames = decode(Media(item["kind"], source, (height, width), times))
    return [
        {"time": time if is_video else None, "jpeg": _jpeg_base64(pixels)}
        for time, pixels in zip(times, frames, strict=True)
    ]


def _jpeg_base64(pixels: np.ndarray) -> str:
    from PIL import Image  # It comes with the video extra.

    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return base64.b64encode(buffer.getvalue()).decode()
