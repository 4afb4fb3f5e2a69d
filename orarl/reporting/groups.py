"""The group explorer's data: some steps' samples, with frames and the spans and boxes to draw on them."""

import base64
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from orarl.data.columns import renamed
from orarl.data.media.frames import MediaError, decode
from orarl.data.readers.hub import HUB, dataset_rows
from orarl.data.readers.parquet import parquet_rows
from orarl.errors import InputError
from orarl.prompts.records.parsing import make_record
from orarl.reporting.runs import Run
from orarl.tasks import TASKS
from orarl.types import Media, Record, Source

FRAMES, SIDE = 6, 192


def explore(run: Run, steps: int, groups: int) -> dict[str, Any]:
    """Evenly spaced steps, the last among them; and how many steps, and groups in each, the run folder has."""
    files, found, counts = sorted(run.path.glob("samples/train_step_??????.jsonl")), {}, {}
    for place in np.linspace(len(files) - 1, 0, min(steps, len(files))).round().astype(int)[::-1]:
        with _reading(path := files[place]):
            lines = path.read_bytes().splitlines()
            found[path], counts[_step(path)] = list(map(json.loads, lines[:groups])), len(lines)
    embedded, shown = _Embedded(run, [group for listed in found.values() for group in listed]), {}
    for path, listed in found.items():
        with _reading(path):
            shown[_step(path)] = [_group(group, embedded) for group in listed]
    return {"steps": shown, "step_count": len(files), "group_counts": counts}


def _step(path: Path) -> int:
    return int(path.stem.rpartition("_")[2])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # a live run has just gone back to its checkpoint
        pass
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Remove it.") from error


class _Embedded:
    """Media that a data file holds as bytes. They are not in the run folder, so the shown rows are read again."""

    def __init__(self, run: Run, groups: Sequence[dict[str, Any]]) -> None:
        prefix = "data.columns."
        self.columns = {key.removeprefix(prefix): name for key, name in run.settings.items() if key.startswith(prefix)}
        self.wanted = [str(group.get("row")).rpartition(" row ") for group in groups if isinstance(group, dict)]
        self.rows: dict[str, dict[str, Any]] = {}  # by file, then by place

    def source(self, where: str, number: int, item: dict[str, Any]) -> Source:
        name = where.rpartition(" row ")[0]
        if name not in self.rows:
            only = {int(row) for file, _, row in self.wanted if file == name}
            self.rows[name] = dict(self._read(name, only))
        row = self.rows[name].get(where)
        media = (
            make_record(where, renamed(where, row, self.columns), None, True, Path(name).parent).media if row else ()
        )
        if len(media) <= number:
            raise InputError(f"{where} is gone")
        if isinstance(source := media[number].source, tuple):
            return tuple(source[min(len(source) - 1, round(t / item["duration"] * len(source)))] for t in item["times"])
        return source

    def _read(self, name: str, only: set[int]) -> Iterable[tuple[str, Any]]:
        if name.startswith(HUB):
            return dataset_rows(name.removesuffix(" train"), "data.train_files", "train", only)
        return parquet_rows(Path(name), only) if Path(name).is_file() else ()


def _group(group: dict[str, Any], embedded: _Embedded) -> dict[str, Any]:
    task, media = TASKS.get(group["task"]), group.pop("media")
    if task is not None:
        for row in group["rows"]:
            row["marks"] = task.marks(row["response"])
        try:
            group["truth"] = task.marks(task.oracle(Record(group["row"], "", group["answer"], task.name)))
        except ValueError:  # a label that is a mask, or that only the user's reward reads
            group["truth"] = {}
    group["duration"] = max((item["duration"] for item in media), default=0)
    try:
        group["frames"] = [
            frame for n, item in enumerate(media[:FRAMES]) for frame in _frames(embedded, group, n, item)
        ]
    except (MediaError, InputError, ImportError) as error:
        group["note"] = f"The frames cannot be shown: {error}"
    return group


def _frames(embedded: _Embedded, group: dict[str, Any], number: int, item: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Some of the frames that the model saw; where the label has boxes at times, the nearest to those."""
    from PIL import Image

    times, source = np.array(item["times"] or [0.0]), item["source"]
    boxed = [time for time, _ in group.get("truth", {}).get("boxes", ()) if time is not None]
    places = sorted({int(abs(times - time).argmin()) for time in boxed}) or list(range(len(times)))
    places = [places[n] for n in np.linspace(0, len(places) - 1, min(FRAMES, len(places))).round().astype(int)]
    source = embedded.source(group["row"], number, item) if source is None else source
    source = tuple(source[place] for place in places) if isinstance(source, list | tuple) else source
    height, width = (max(1, side * SIDE // max(item["size"])) for side in item["size"])
    chosen = tuple(times[places].tolist())
    for time, pixels in zip(chosen, decode(Media(item["kind"], source, (height, width), chosen)), strict=True):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=70)
        yield {"time": time if item["times"] else None, "jpeg": base64.b64encode(buffer.getvalue()).decode()}
