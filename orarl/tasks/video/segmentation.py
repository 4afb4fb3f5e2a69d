"""Prompt a segmenter: a box, three points on the object and three off it, and for video a time."""

import ast
import math
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from orarl.errors import InputError, brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean
from orarl.tasks.parsing import (
    canonical_name,
    in_answer_tags,
    payload_or_text,
    read_lenient_json,
    read_strict_json,
    to_float,
    to_floats,
)
from orarl.tasks.video.boxes import COORDINATE_SCALE, Box, box_iou
from orarl.tasks.video.masks import DURATION_KEYS, FPS_KEYS, mask_at, stored_mask
from orarl.tasks.video.units import coordinates_problem, times_problem
from orarl.types import Record

Point = tuple[float, ...]
Points = tuple[Point, ...]


class Hints(NamedTuple):
    """What a response or a label tells the segmenter. The names are the keys of its JSON, and `boxes` is one box."""

    boxes: Box
    positive_points: Points
    negative_points: Points
    time: float | None


class _Components(NamedTuple):
    """The parts of the reward, under the names by which they are logged; or the weights of those parts."""

    box_iou: float = 0.0
    time_sim: float = 0.0
    pos_sim: float = 0.0
    neg_sim: float = 0.0


WEIGHTS = {
    "image": _Components(box_iou=0.5, time_sim=0.0, pos_sim=0.25, neg_sim=0.25),
    "video": _Components(box_iou=0.35, time_sim=0.1, pos_sim=0.4, neg_sim=0.15),
}
NUM_POINTS = 3  # of each kind
POINT_SIGMA = 50  # The similarity of points is a Gaussian of their mean distance, in 0-1000 coordinates.
TIME_SCALE_S = 2  # The similarity of times falls by a factor of e in this time.
MASK_TOLERANCE_PIXELS = 3
# Negative points are easy to place, so against a mask the reward is capped unless the other hints find the object.
CAP_WITHOUT_POSITIVE_POINT = 0.1
CAP_WITH_POOR_BOX = 0.2
POOR_BOX_IOU = 0.1
EXAMPLE_HINTS = Hints(
    boxes=(10, 20, 300, 400),
    positive_points=((90, 90), (150, 200), (200, 300)),
    negative_points=((5, 5), (400, 50), (50, 500)),
    time=2.5,
)


class Segmentation(Task):
    """The response gives `Hints`. They are scored against the record's mask, or else against the label's hints."""

    name = "segmentation"
    aliases = ("image_segmentation", "video_segmentation", "referring_segmentation", "mask_segmentation")
    max_new_tokens = 192
    reads = (
        "data_type",
        "segmentation_output",
        "segmentation_polygon",
        "task_payload",
        "video_metadata",
        *FPS_KEYS,
        *DURATION_KEYS,
    )

    def require(self) -> None:
        try:
            import pycocotools  # noqa: F401
        except ImportError as error:
            raise InputError('Task segmentation needs pycocotools. In the checkout: pip install ".[video]"') from error

    def instruct(self, record: Record) -> str:
        is_video = kind_of(record) == "video"
        opening = "Give a time in seconds and, at that time, its box" if is_video else "Give its box"
        example = _write_hints(EXAMPLE_HINTS, is_video)
        return f"{opening}, three points on it and three points off it, in 0-1000 coordinates, as in {example}."

    def truth(self, record: Record) -> Hints | None:
        """Return the label's hints. A record that has a mask needs none."""
        label = _read_label(record)
        if stored_mask(record.fields) is not None:
            return label
        if label is None or (kind_of(record) == "video" and label.time is None):
            raise ValueError(f"the answer {brief(record.answer)} needs a box, 3 + 3 points and, for video, a time")
        return label

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        label = _read_label(record)
        if label is None:
            return None
        times = [] if label.time is None else [label.time]
        point_coordinates: list[float] = []
        for point in label.positive_points + label.negative_points:
            point_coordinates += point
        return (
            times_problem(times, seconds) or coordinates_problem(label.boxes) or coordinates_problem(point_coordinates)
        )

    def oracle(self, record: Record) -> str:
        label = self.truth(record)
        if label is None:
            raise ValueError("it has a mask, but no box and points to write an oracle from")
        return _write_hints(label, is_video=kind_of(record) == "video")

    def parse(self, response: str) -> Hints | None:
        return _read_hints(read_lenient_json(response))

    def marks(self, response: str) -> dict[str, Any]:
        hints = self.parse(response)
        return {"boxes": [(hints.time, hints.boxes)]} if hints else {}

    def score(self, response: str, record: Record) -> dict[str, float]:
        label = self.truth(record)
        kind = kind_of(record)
        is_video = kind == "video"
        hints = _read_hints(read_strict_json(response))
        if hints is not None and is_video and hints.time is None:
            hints = None

        uses_mask = stored_mask(record.fields) is not None
        components = _Components()
        cap = 1.0
        if hints is not None:
            time = hints.time if is_video else None
            mask = mask_at(record.fields, time) if uses_mask else None
            if mask is not None:
                if mask.any():  # A time at which the object cannot be seen earns nothing.
                    components = _compare_with_mask(hints, mask)
                    cap = _cap_against_mask(components)
            elif label is not None and not (uses_mask and is_video):
                # An image whose mask cannot be read falls back on the label's hints. A video does not.
                components = _compare_with_label(hints, label)
                uses_mask = False

        weighted_sum = sum(weight * value for weight, value in zip(WEIGHTS[kind], components, strict=True))
        reward = min(cap, weighted_sum)
        return {
            "overall": reward,
            "accuracy": reward,
            "format": float(hints is not None),
            "mask_aware_used": float(uses_mask),
            **components._asdict(),
        }


def kind_of(record: Record) -> str:
    """Return "image" or "video": as the record's `data_type` says, or else as its label or its media show."""
    stated = canonical_name(record.fields.get("data_type"))
    if stated in WEIGHTS:
        return stated
    label = _read_label(record)
    if label is not None:
        return "image" if label.time is None else "video"
    return "video" if any(file.kind == "video" for file in record.media) else "image"


def _read_label(record: Record) -> Hints | None:
    """Read a label's hints from a mapping, from JSON, or from the text of a Python dict."""
    try:
        hints = _read_hints(read_lenient_json(record.answer))
        if hints is None:
            text = payload_or_text(str(record.answer)).strip()
            hints = _read_hints(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return hints


def _read_hints(value: Any) -> Hints | None:
    if not isinstance(value, dict):
        return None
    box = to_floats(value.get("boxes"), 4)
    positive_points = _read_points(value.get("positive_points"))
    negative_points = _read_points(value.get("negative_points"))
    if box is None or positive_points is None or negative_points is None:
        return None
    x1, x2 = sorted((box[0], box[2]))
    y1, y2 = sorted((box[1], box[3]))
    return Hints((x1, y1, x2, y2), positive_points, negative_points, to_float(value.get("time")))


def _read_points(value: Any) -> Points | None:
    if not isinstance(value, list | tuple) or len(value) != NUM_POINTS:
        return None
    points = []
    for item in value:
        point = to_floats(item, 2)
        if point is None:
            return None
        points.append(point)
    return tuple(points)


def _write_hints(hints: Hints, is_video: bool) -> str:
    payload = hints._asdict()
    if not is_video:
        del payload["time"]
    return in_answer_tags(payload)


def _compare_with_label(hints: Hints, label: Hints) -> _Components:
    time_similarity = 1.0
    if hints.time is not None and label.time is not None:
        time_similarity = math.exp(-abs(hints.time - label.time) / TIME_SCALE_S)
    return _Components(
        box_iou=box_iou(hints.boxes, label.boxes),
        time_sim=time_similarity,
        pos_sim=_point_similarity(hints.positive_points, label.positive_points),
        neg_sim=_point_similarity(hints.negative_points, label.negative_points),
    )


def _point_similarity(predicted: Points, expected: Points) -> float:
    """Return a Gaussian of the mean distance between two sets of points, paired in the best way."""
    distance = min(mean(map(math.dist, order, expected)) for order in permutations(predicted))
    return math.exp(-(distance**2) / (2 * POINT_SIGMA**2))


def _compare_with_mask(hints: Hints, mask: np.ndarray) -> _Components:
    return _Components(
        box_iou=box_iou(hints.boxes, _bounding_box(mask)),
        time_sim=1.0,  # The time has already chosen the mask's frame.
        pos_sim=mean(_is_on_mask(point, mask) for point in hints.positive_points),
        neg_sim=1 - mean(_is_on_mask(point, mask) for point in hints.negative_points),
    )


def _cap_against_mask(components: _Components) -> float:
    if components.pos_sim == 0:
        return CAP_WITHOUT_POSITIVE_POINT
    if components.box_iou < POOR_BOX_IOU:
        return CAP_WITH_POOR_BOX
    return 1.0


def _bounding_box(mask: np.ndarray) -> Box:
    """Return the tight box around a mask that is not empty, in 0-1000 coordinates."""
    height, width = mask.shape
    columns = np.flatnonzero(mask.any(axis=0)).tolist()
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    return (
        COORDINATE_SCALE * columns[0] / width,
        COORDINATE_SCALE * rows[0] / height,
        COORDINATE_SCALE * (columns[-1] + 1) / width,
        COORDINATE_SCALE * (rows[-1] + 1) / height,
    )


def _is_on_mask(point: Point, mask: np.ndarray) -> bool:
    height, width = mask.shape
    x = round(point[0] * width / COORDINATE_SCALE)
    y = round(point[1] * height / COORDINATE_SCALE)
    if not (0 <= x < width and 0 <= y < height):
        return False
    rows = slice(max(0, y - MASK_TOLERANCE_PIXELS), y + MASK_TOLERANCE_PIXELS + 1)
    columns = slice(max(0, x - MASK_TOLERANCE_PIXELS), x + MASK_TOLERANCE_PIXELS + 1)
    return bool(mask[rows, columns].any())
