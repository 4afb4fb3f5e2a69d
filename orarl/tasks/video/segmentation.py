"""Prompt a segmenter: a box, three points on the object and three off it, and for video a time."""

import ast
import math
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from orarl.errors import InputError, brief
from orarl.tasks import units
from orarl.tasks.base import Task
from orarl.tasks.parsing import canonical, lenient, mean, number, numbers, payload_of, strict_json, tagged
from orarl.tasks.video.boxes import Box, box_iou
from orarl.tasks.video.masks import FPS_KEYS, LENGTH_KEYS, mask_at, stored_mask
from orarl.types import Record

Points = tuple[tuple[float, ...], ...]
PARTS = ("box_iou", "time_sim", "pos_sim", "neg_sim")
WEIGHTS = {"image": (0.5, 0, 0.25, 0.25), "video": (0.35, 0.1, 0.4, 0.15)}


class Hints(NamedTuple):
    """What a reply or a label tells the segmenter."""

    boxes: Box
    positive_points: Points
    negative_points: Points
    time: float | None


def _hints(value: Any) -> Hints | None:
    if not isinstance(value, dict) or (box := numbers(value.get("boxes"), 4)) is None:
        return None
    sets = []
    for listed in (value.get("positive_points"), value.get("negative_points")):
        points = tuple(filter(None, (numbers(p, 2) for p in listed))) if isinstance(listed, list | tuple) else ()
        if len(points) != 3 or len(listed or ()) != 3:
            return None
        sets.append(points)
    (x1, x2), (y1, y2) = sorted(box[::2]), sorted(box[1::2])
    return Hints((x1, y1, x2, y2), sets[0], sets[1], number(value.get("time")))


def _label(record: Record) -> Hints | None:
    try:
        return _hints(lenient(record.answer)) or _hints(ast.literal_eval(payload_of(str(record.answer)).strip()))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def kind_of(record: Record) -> str:
    stated, label = canonical(record.fields.get("data_type")), _label(record)
    if stated in WEIGHTS:
        return stated
    timed = label.time is not None if label else any(file.kind == "video" for file in record.media)
    return "video" if timed else "image"


def _against_label(hints: Hints, label: Hints) -> tuple[float, ...]:
    def similarity(points: Points, true: Points) -> float:
        distance = min(mean(map(math.dist, order, true)) for order in permutations(points))
        return math.exp(-(distance**2) / (2 * 50**2))

    timing = 1.0 if hints.time is None or label.time is None else math.exp(-abs(hints.time - label.time) / 2)
    on = similarity(hints.positive_points, label.positive_points)
    off = similarity(hints.negative_points, label.negative_points)
    return box_iou(hints.boxes, label.boxes), timing, on, off


def _against_mask(hints: Hints, mask: np.ndarray) -> tuple[float, ...]:
    height, width = mask.shape

    def inside(point: tuple[float, ...]) -> bool:
        x, y = round(point[0] * width / 1000), round(point[1] * height / 1000)
        return 0 <= x < width and 0 <= y < height and bool(mask[max(0, y - 3) : y + 4, max(0, x - 3) : x + 4].any())

    xs, ys = np.flatnonzero(mask.any(0)).tolist(), np.flatnonzero(mask.any(1)).tolist()
    tight = 1000 * xs[0] / width, 1000 * ys[0] / height, 1000 * (xs[-1] + 1) / width, 1000 * (ys[-1] + 1) / height
    on, off = mean(map(inside, hints.positive_points)), 1 - mean(map(inside, hints.negative_points))
    return box_iou(hints.boxes, tight), 1.0, on, off


class Segmentation(Task):
    name = "segmentation"
    aliases = tuple(f"{kind}_segmentation" for kind in ("image", "video", "referring", "mask"))
    max_new_tokens = 192
    reads = (
        "data_type",
        "segmentation_output",
        "segmentation_polygon",
        "task_payload",
        "video_metadata",
        *FPS_KEYS,
        *LENGTH_KEYS,
    )

    def require(self) -> None:
        try:
            import pycocotools  # noqa: F401
        except ImportError as error:
            raise InputError('Task segmentation needs pycocotools. In the checkout: pip install ".[video]"') from error

    def instruct(self, record: Record) -> str:
        video = kind_of(record) == "video"
        example = Hints((10, 20, 300, 400), ((90, 90), (150, 200), (200, 300)), ((5, 5), (400, 50), (50, 500)), 2.5)
        return (
            f"Give {'a time in seconds and, at that time, ' * video}its box, three points on it and "
            f"three points off it, in 0-1000 coordinates, as in {_written(example, video)}."
        )

    def truth(self, record: Record) -> Hints | None:
        """None where a mask stands for the label."""
        label = _label(record)
        if stored_mask(record.fields) is None and (
            label is None or (kind_of(record) == "video" and label.time is None)
        ):
            raise ValueError(f"the answer {brief(record.answer)} needs a box, 3 + 3 points and, for video, a time")
        return label

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        if (label := _label(record)) is None:
            return None
        points = [value for point in (*label.positive_points, *label.negative_points) for value in point]
        timing = units.of_times([] if label.time is None else [label.time], seconds)
        return timing or units.of_coordinates(label.boxes) or units.of_coordinates(points)

    def oracle(self, record: Record) -> str:
        if (label := self.truth(record)) is None:
            raise ValueError("it has a mask, but no box and points to write an oracle from")
        return _written(label, kind_of(record) == "video")

    def parse(self, response: str) -> Hints | None:
        return _hints(lenient(response))

    def marks(self, response: str) -> dict[str, Any]:
        return {"boxes": [(hints.time, hints.boxes)]} if (hints := self.parse(response)) else {}

    def score(self, response: str, record: Record) -> dict[str, float]:
        hints, label, kind = _hints(strict_json(response)), self.truth(record), kind_of(record)
        if hints is not None and kind == "video" and hints.time is None:
            hints = None
        masked, cap = stored_mask(record.fields) is not None, 1.0
        parts: tuple[float, ...] = (0.0,) * 4
        if hints is not None:
            mask = mask_at(record.fields, hints.time if kind == "video" else None) if masked else None
            if mask is not None and mask.any():
                parts = _against_mask(hints, mask)
                cap = 0.1 if parts[2] == 0 else 0.2 if parts[0] < 0.1 else 1.0
            elif label is not None and mask is None and not (masked and kind == "video"):
                parts, masked = _against_label(hints, label), False
        value = min(cap, sum(weight * part for weight, part in zip(WEIGHTS[kind], parts, strict=True)))
        flags = {"format": float(hints is not None), "mask_aware_used": float(masked)}
        return {"overall": value, "accuracy": value, **flags, **dict(zip(PARTS, parts, strict=True))}


def _written(hints: Hints, video: bool) -> str:
    return tagged({name: value for name, value in hints._asdict().items() if video or name != "time"})
