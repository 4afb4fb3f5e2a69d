"""Say when something happens, and box it at each second. The score is 0.2 temporal IoU + 0.8 spatial IoU."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks import units
from orarl.tasks.base import Task
from orarl.tasks.parsing import lenient, mean, numbers, shares, strict_json, tagged
from orarl.tasks.video.boxes import Track, coverage, read_track, track_ious
from orarl.tasks.video.temporal_grounding import Span, read_span, span_iou
from orarl.types import Record

Tube = tuple[Span, Track]


def _read(value: Any) -> Tube | None:
    """Leniently: a list of boxes starts at the span's first second."""
    found = lenient(value)
    if not isinstance(found, dict) or (span := read_span(found)) is None:
        return None
    boxes = found.get("boxes")
    return span, read_track(dict(enumerate(boxes, round(span[0]))) if isinstance(boxes, list) else boxes)


def _read_strictly(response: str) -> Tube | None:
    found = strict_json(response)
    if not isinstance(found, dict):
        return None
    span, track = numbers(found.get("time"), 2), read_track(found.get("boxes"), strict=True)
    return ((span[0], span[1]), track) if span and span[0] <= span[1] and track else None


def _ious(predicted: Tube | None, true: Tube) -> tuple[float, float]:
    return (span_iou(predicted[0], true[0]), mean(track_ious(predicted[1], true[1]))) if predicted else (0.0, 0.0)


class SpatialTemporalGrounding(Task):
    name = "spatial_temporal_grounding"
    aliases = (
        *("stvg", "spatio_temporal_grounding", "spatiotemporal_grounding"),
        *("video_spatial_temporal_grounding", "video_grounding"),
    )
    instruction = (
        "Give the start and end in seconds, and its box at each whole second in 0-1000 coordinates, as in "
        '<answer>{"time":[9,10],"boxes":{"9":[10,20,300,400],"10":[15,20,305,400]}}</answer>.'
    )
    max_new_tokens = 2048

    def truth(self, record: Record) -> Tube:
        tube = _read(record.answer)
        if tube is None or not tube[1]:
            raise ValueError(f"the answer {brief(record.answer)} needs a time span and at least one box")
        return tube

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        if (tube := _read(record.answer)) is None:
            return None
        boxes = lenient(record.answer).get("boxes")
        return units.of_times(tube[0], seconds) or units.of_track(
            boxes if isinstance(boxes, dict) else tube[1], seconds
        )

    def oracle(self, record: Record) -> str:
        span, track = self.truth(record)
        return tagged({"time": span, "boxes": dict(sorted(track.items()))})

    def parse(self, response: str) -> tuple | None:
        tube = _read(response)
        return tube and (tube[0], *tube[1].items())

    def marks(self, response: str) -> dict[str, Any]:
        return {"span": tube[0], "boxes": tube[1:]} if (tube := self.parse(response)) else {}

    def score(self, response: str, record: Record) -> dict[str, float]:
        tube, true = _read_strictly(response), self.truth(record)
        temporal, spatial = _ious(tube, true)
        value = 0.2 * temporal + 0.8 * spatial
        parts = {"tiou": temporal, "siou_strict": spatial, "coverage": coverage(tube[1] if tube else {}, true[1])}
        return {"overall": value, "format": float(tube is not None), "accuracy": value, **parts}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        pairs = [_ious(_read(text), self.truth(record)) for text, record in zip(responses, records, strict=True)]
        temporal, spatial = zip(*pairs, strict=True)
        return {"tiou": mean(temporal), "siou": mean(spatial), **shares("tiou", temporal), **shares("siou", spatial)}
