"""Box the thing that the text refers to. The score is the IoU."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks import units
from orarl.tasks.base import Task
from orarl.tasks.parsing import NUMBER, envelope, lenient, mean, numbers, payload_of, shares, tagged
from orarl.tasks.video.boxes import Box, box_iou
from orarl.types import Record

_CORNER = rf"\(\s?({NUMBER})\s?,\s?({NUMBER})\s?\)"


def read_box(value: Any) -> Box | None:
    """The first box in JSON, else two corners in brackets, else the last four numbers."""
    found = lenient(value)
    for _ in range(4):
        if box := numbers(found, 4):
            return box
        if isinstance(found, dict):
            found = next((found[key] for key in ("bbox_2d", "bbox", "box", "boxes") if key in found), None)
        elif isinstance(found, list) and found:
            found = found[0]
    if not isinstance(value, str):
        return None
    text = payload_of(value).replace("bbox_2d", "")
    corners = re.search(rf"{_CORNER}\s?,\s?{_CORNER}", text)
    return numbers(corners.groups() if corners else re.findall(NUMBER, text)[-4:], 4)


def _fenced_box(response: str) -> Box | None:
    """The form that Qwen models answer in: a one-item list in a json code fence."""
    text = response.strip()
    found = lenient(text) if text.startswith("```json") and text.endswith("```") else None
    one_item = isinstance(found, list) and len(found) == 1 and isinstance(found[0], dict)
    return numbers(found[0].get("bbox_2d"), 4) if isinstance(found, list) and one_item else None


class SpatialGrounding(Task):
    name = "spatial_grounding"
    aliases = (
        *("spatial", "visual_grounding", "image_grounding", "bbox_grounding", "refcoco"),
        *("referring_expression_comprehension", "rec"),
    )
    instruction = 'Give its box in 0-1000 coordinates, as in <answer>[{"bbox_2d":[10,20,300,400]}]</answer>.'
    max_new_tokens = 64

    def truth(self, record: Record) -> Box:
        box = read_box(record.answer)
        if box is None:
            raise ValueError(f"the answer {brief(record.answer)} is not a box such as [10, 20, 300, 400]")
        return box

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        return units.of_coordinates(read_box(record.answer) or ())

    def oracle(self, record: Record) -> str:
        return tagged([{"bbox_2d": self.truth(record)}])

    def parse(self, response: str) -> Box | None:
        return read_box(response)

    def marks(self, response: str) -> dict[str, Any]:
        return {"boxes": [(None, box)]} if (box := self.parse(response)) else {}

    def score(self, response: str, record: Record) -> dict[str, float]:
        box = read_box(envelope(response)) or _fenced_box(response)
        iou = box_iou(box, self.truth(record))
        return {"overall": iou, "format": float(box is not None), "iou": iou}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        ious = [box_iou(self.parse(text), self.truth(record)) for text, record in zip(responses, records, strict=True)]
        return {"miou": mean(ious), **shares("acc", ious, (0.5, 0.7, 0.9))}
