"""Collect the data of the page's group explorer: some steps' samples, with the spans and boxes to draw for them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orarl.data.media.frames import MediaError
from orarl.errors import InputError
from orarl.reporting.runs import RunLog
from orarl.reporting.thumbnails import EmbeddedMedia, evenly_spaced, make_thumbnails
from orarl.tasks import TASKS, Task
from orarl.types import Record


def sample_groups(run: RunLog, steps: int, groups: int) -> dict[str, Any]:
    """Return the first `groups` groups of `steps` evenly spaced steps, and how many of both the run folder has."""
    files = sorted(run.path.glob("samples/train_step_??????.jsonl"))
    # Counting from the newest file makes sure that the last step is among those shown.
    shown_files = sorted(evenly_spaced(files[::-1], steps))

    groups_by_file = {}
    group_counts = {}
    for path in shown_files:
        with _reading(path):
            lines = path.read_bytes().splitlines()
            groups_by_file[path] = [json.loads(line) for line in lines[:groups]]
            group_counts[_step_of(path)] = len(lines)

    embedded = EmbeddedMedia(run)
    for path, file_groups in groups_by_file.items():
        with _reading(path):
            for group in file_groups:
                embedded.request(group["row"])

    groups_by_step = {}
    for path, file_groups in groups_by_file.items():
        with _reading(path):
            groups_by_step[_step_of(path)] = [_annotate(group, embedded) for group in file_groups]
    return {"steps": groups_by_step, "step_count": len(files), "group_counts": group_counts}


def _step_of(path: Path) -> int:
    return int(path.stem.rpartition("_")[2])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Skip a samples file that has vanished, and name one that is damaged."""
    try:
        yield
    except FileNotFoundError:
        pass  # A live run has just gone back to its checkpoint.
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Remove it.") from error


def _annotate(group: dict[str, Any], embedded: EmbeddedMedia) -> dict[str, Any]:
    """Add the marks of the label and of each response to the group, and replace its media with thumbnails."""
    task = TASKS.get(group["task"])
    if task is not None:
        for row in group["rows"]:
            row["marks"] = task.marks(row["response"])
        group["truth"] = _label_marks(group, task)

    media = group.pop("media")
    group["duration"] = max((item["duration"] for item in media), default=0)
    true_boxes = group.get("truth", {}).get("boxes", ())
    box_times = [time for time, _ in true_boxes if time is not None]
    try:
        group["frames"] = make_thumbnails(group["row"], media, box_times, embedded)
    except (MediaError, InputError, ImportError) as error:
        group["note"] = f"The frames cannot be shown: {error}"
    return group


def _label_marks(group: dict[str, Any], task: Task) -> dict[str, Any]:
    try:
        return task.marks(task.oracle(Record(group["row"], "", group["answer"], task.name)))
    except ValueError:
        return {}  # The label is a mask, or only the user's reward can read it.
