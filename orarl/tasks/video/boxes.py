"""Boxes [x1, y1, x2, y2] in 0-1000 coordinates, and tracks of one box for each second."""

import re
from typing import Any

from orarl.tasks.metrics import mean
from orarl.tasks.parsing import to_floats

COORDINATE_SCALE = 1000  # Coordinates are thousandths of the width and the height.
_STRICT_SECOND = re.compile(r"-?[0-9]{1,9}")
_LENIENT_SECOND = re.compile(r"-?[0-9]{1,9}(\.0*)?")

Box = tuple[float, ...]
Track = dict[int, Box]  # by second


def box_iou(predicted: Box | None, label: Box) -> float:
    """Return the IoU of two boxes in continuous coordinates. It is 0 for a missing or inverted box."""
    if predicted is None:
        return 0.0
    width = min(predicted[2], label[2]) - max(predicted[0], label[0])
    height = min(predicted[3], label[3]) - max(predicted[1], label[1])
    intersection = width * height
    if width <= 0 or height <= 0 or intersection == 0:  # The product of two tiny sides may round to 0.
        return 0.0
    return intersection / (_area(predicted) + _area(label) - intersection)


def _area(box: Box) -> float:
    x1, y1, x2, y2 = box
    return (x2 - x1) * (y2 - y1)


def read_track(value: Any, strict: bool = False) -> Track:
    """Read a map from seconds to boxes. An entry that cannot be read is skipped, or if `strict` empties the track."""
    if not isinstance(value, dict):
        return {}
    second_pattern = _STRICT_SECOND if strict else _LENIENT_SECOND
    track = {}
    for key, item in value.items():
        box = to_floats(item, 4)
        if box and second_pattern.fullmatch(str(key)):
            track[int(float(key))] = box
    # This also catches two spellings of one second, such as "1" and "01".
    if strict and len(track) != len(value):
        return {}
    return track


def track_ious(predicted: Track, label: Track) -> list[float]:
    """Return an IoU for each second of the label. A missing box gives 0, and extra boxes are ignored."""
    return [box_iou(predicted.get(second), box) for second, box in label.items()]


def track_coverage(predicted: Track, label: Track) -> float:
    """Return the share of the label's seconds for which a box was predicted."""
    return mean(second in predicted for second in label)
