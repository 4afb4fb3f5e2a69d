"""Box the thing that the text refers to. The score is the IoU."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean, shares_at_thresholds
from orarl.tasks.parsing import (
    NUMBER_PATTERN,
    in_answer_tags,
    payload_or_text,
    read_lenient_json,
    strict_payload,
    to_floats,
)
from orarl.tasks.video.boxes import Box, box_iou
from orarl.tasks.video.units import coordinates_problem
from orarl.types import Record

BOX_KEYS = ("bbox_2d", "bbox", "box", "boxes")
MAX_BOX_DEPTH = 4  # the levels of JSON in which a box is looked for
_CORNER = rf"\(\s?({NUMBER_PATTERN})\s?,\s?({NUMBER_PATTERN})\s?\)"
_TWO_CORNERS = re.compile(rf"{_CORNER}\s?,\s?{_CORNER}")  # (10,20),(300,400)


class SpatialGrounding(Task):
    """The response is one box, in answer tags or in the code fence that Qwen models write."""

    name = "spatial_grounding"
    aliases = (
        "spatial",
        "visual_grounding",
        "image_grounding",
        "bbox_grounding",
        "refcoco",
        "referring_expression_comprehension",
        "rec",
    )
    instruction = 'Give its box in 0-1000 coordinates, as in <answer>[{"bbox_2d":[10,20,300,400]}]</answer>.'
    max_new_tokens = 64

    def truth(self, record: Record) -> Box:
        box = _read_box(record.answer)
        if box is None:
            raise ValueError(f"the answer {brief(record.answer)} is not a box such as [10, 20, 300, 400]")
        return box

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        box = _read_box(record.answer)
        return None if box is None else coordinates_problem(box)

    def oracle(self, record: Record) -> str:
        return in_answer_tags([{"bbox_2d": self.truth(record)}])

    def parse(self, response: str) -> Box | None:
        return _read_box(response)

    def marks(self, response: str) -> dict[str, Any]:
        box = self.parse(response)
        return {"boxes": [(None, box)]} if box else {}

    def score(self, response: str, record: Record) -> dict[str, float]:
        box = _read_box(strict_payload(response)) or _read_fenced_box(response)
        iou = box_iou(box, self.truth(record))
        return {"overall": iou, "format": float(box is not None), "iou": iou}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        ious = []
        for response, record in zip(responses, records, strict=True):
            ious.append(box_iou(self.parse(response), self.truth(record)))
        return {"miou": mean(ious), **shares_at_thresholds("acc", ious, thresholds=(0.5, 0.7, 0.9))}


def _read_box(value: Any) -> Box | None:
    """Return the first box in JSON, or else two corners in brackets, or else the last four numbers."""
    box = _find_box_in_json(read_lenient_json(value))
    if box or not isinstance(value, str):
        return box
    text = payload_or_text(value).replace("bbox_2d", "")  # The 2 in that key is no coordinate.
    corners = _TWO_CORNERS.search(text)
    coordinates = corners.groups() if corners else re.findall(NUMBER_PATTERN, text)[-4:]
    return to_floats(coordinates, 4)


def _find_box_in_json(value: Any) -> Box | None:
    for _ in range(MAX_BOX_DEPTH):
        box = to_floats(value, 4)
        if box:
            return box
        if isinstance(value, dict):
            value = next((value[key] for key in BOX_KEYS if key in value), None)
        elif isinstance(value, list) and value:
            value = value[0]
    return None


def _read_fenced_box(response: str) -> Box | None:
    """Read the form that Qwen models answer in: a list of one object, in a `json` code fence."""
    text = response.strip()
    if not text.startswith("```json") or not text.endswith("```"):
        return None
    items = read_lenient_json(text)
    if not isinstance(items, list) or len(items) != 1 or not isinstance(items[0], dict):
        return None
    return to_floats(items[0].get("bbox_2d"), 4)
