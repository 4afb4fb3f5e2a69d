"""Boxes [x1, y1, x2, y2] in 0-1000 coordinates, and tracks of one box per second."""

import re
from typing import Any

from orarl.tasks.parsing import mean, numbers

Box = tuple[float, ...]
Track = dict[int, Box]


def box_iou(a: Box | None, b: Box) -> float:
    """Continuous, with no +1; 0 for a missing or inverted box."""
    if a is None:
        return 0.0
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    if width <= 0 or height <= 0 or width * height == 0:
        return 0.0
    return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height)


def read_track(value: Any, strict: bool = False) -> Track:
    """The boxes by second. If `strict`, a key or box that cannot be read makes the whole track empty."""
    items = value.items() if isinstance(value, dict) else ()
    second = r"-?[0-9]{1,9}" if strict else r"-?[0-9]{1,9}(\.0*)?"
    track = {int(float(k)): box for k, v in items if re.fullmatch(second, str(k)) and (box := numbers(v, 4))}
    return track if len(track) == len(items) or not strict else {}


def track_ious(predicted: Track, true: Track) -> list[float]:
    """One IoU per true second. A missing box is 0, and extra ones are ignored."""
    return [box_iou(predicted.get(second), box) for second, box in true.items()]


def coverage(predicted: Track, true: Track) -> float:
    return mean(second in predicted for second in true)
