"""The group explorer's data: some steps' samples, with frames and the spans and boxes to draw on them."""

import base64
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from orarl.config.schema import DataConfig
from orarl.data.frames import MediaError, decode
from orarl.data.records import make_record
from orarl.data.sources import HUB, read_rows
from orarl.data.types import Media, Record, Source
from orarl.errors import InputError
from orarl.reporting.runs import Run
from orarl.tasks import TASKS

FRAMES, SIDE, MAX_TEXT = 6, 192, 6000


def explore(run: Run, steps: int, groups: int) -> dict[int, list[dict[str, Any]]]:
    """Evenly spaced steps, the last among them."""
    files, found = sorted(run.path.glob("samples/train_step_*.jsonl")), {}
    for place in np.linspace(len(files) - 1, 0, min(steps, len(files))).round().astype(int)[::-1]:
        try:
            lines = files[place].read_bytes().splitlines()[:groups]
            found[int(files[place].stem.rpartition("_")[2])] = [_group(run, json.loads(line)) for line in lines]
        except FileNotFoundError:  # a live run has just gone back to its checkpoint
            continue
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{files[place]} is damaged ({error!r}). Remove it.") from error
    return found


def _group(run: Run, group: dict[str, Any]) -> dict[str, Any]:
    task, media = TASKS.get(group["task"]), group.pop("media")
    if task is not None:
        for row in group["rows"]:
            row["marks"] = task.marks(row["response"])
        try:
            group["truth"] = task.marks(task.oracle(Record(group["row"], "", group["answer"], task.name)))
        except ValueError:  # a label that is a mask, or that only the user's reward reads
            group["truth"] = {}
    if len(text := group["prompt"]) > MAX_TEXT:
        group["prompt"] = (
            f"{text[: MAX_TEXT // 2]}\n[... {len(text) - MAX_TEXT} characters ...]\n{text[-MAX_TEXT // 2 :]}"
        )
    group["duration"] = max((item["duration"] for item in media), default=0)
    try:
        group["frames"] = [frame for n, item in enumerate(media[:FRAMES]) for frame in _frames(run, group, n, item)]
    except (MediaError, InputError, ImportError) as error:
        group["note"] = f"The frames cannot be shown: {error}"
    return group


def _frames(run: Run, group: dict[str, Any], number: int, item: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Some of the frames that the model saw; where the label has boxes at times, the nearest to those."""
    from PIL import Image

    times, source = np.array(item["times"] or [0.0]), item["source"]
    boxed = [time for time, _ in group.get("truth", {}).get("boxes", ()) if time is not None]
    places = sorted({int(abs(times - time).argmin()) for time in boxed}) or list(range(len(times)))
    places = [places[n] for n in np.linspace(0, len(places) - 1, min(FRAMES, len(places))).round().astype(int)]
    source = _embedded(run, group["row"], number, item) if source is None else source
    source = tuple(source[place] for place in places) if isinstance(source, list | tuple) else source
    height, width = (max(1, side * SIDE // max(item["size"])) for side in item["size"])
    chosen = tuple(times[places].tolist())
    for time, pixels in zip(chosen, decode(Media(item["kind"], source, (height, width), chosen)), strict=True):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=70)
        yield {"time": time if item["times"] else None, "jpeg": base64.b64encode(buffer.getvalue()).decode()}


def _embedded(run: Run, where: str, number: int, item: dict[str, Any]) -> Source:
    """Bytes are not copied into the run folder, so they are read from the data again."""
    name = re.sub(r" row \d+$", "", where)
    name = name.removesuffix(" train") if name.startswith(HUB) else name
    columns = {key.split(".", 2)[2]: value for key, value in run.settings.items() if key.startswith("data.columns.")}
    for place, row in read_rows(name, "data.train_files", DataConfig(columns=columns)):
        if place == where and len(media := make_record(where, row, None, True, Path(name).parent).media) > number:
            if isinstance(source := media[number].source, tuple):
                return tuple(
                    source[min(len(source) - 1, round(t / item["duration"] * len(source)))] for t in item["times"]
                )
            return source
    raise InputError(f"{where} is gone")
