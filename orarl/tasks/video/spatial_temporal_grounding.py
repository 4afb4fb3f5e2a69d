"""Say when something happens, and box it at each second. The score is 0.2 temporal IoU + 0.8 spatial IoU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean, shares_at_thresholds
from orarl.tasks.parsing import in_answer_tags, read_lenient_json, read_strict_json, to_floats
from orarl.tasks.video.boxes import Track, read_track, track_coverage, track_ious
from orarl.tasks.video.temporal_grounding import Span, read_span, span_iou
from orarl.tasks.video.units import times_problem, track_problem
from orarl.types import Record

TEMPORAL_WEIGHT = 0.2
SPATIAL_WEIGHT = 0.8


class Tube(NamedTuple):
    """When something happens, and where it is at each second."""

    span: Span
    track: Track


class SpatialTemporalGrounding(Task):
    """The response is a JSON object with a span under `time` and a track under `boxes`."""

    name = "spatial_temporal_grounding"
    aliases = (
        "stvg",
        "spatio_temporal_grounding",
        "spatiotemporal_grounding",
        "video_spatial_temporal_grounding",
        "video_grounding",
    )
    instruction = (
        "Give the start and end in seconds, and its box at each whole second in 0-1000 coordinates, as in "
        '<answer>{"time":[9,10],"boxes":{"9":[10,20,300,400],"10":[15,20,305,400]}}</answer>.'
    )
    max_new_tokens = 2048

    def truth(self, record: Record) -> Tube:
        tube = _read_lenient_tube(record.answer)
        if tube is None or not tube.track:
            raise ValueError(f"the answer {brief(record.answer)} needs a time span and at least one box")
        return tube

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        tube = _read_lenient_tube(record.answer)
        if tube is None:
            return None
        # A map is checked as it was written, because reading it has skipped the entries in other units.
        boxes = read_lenient_json(record.answer).get("boxes")
        if not isinstance(boxes, dict):
            boxes = tube.track
        return times_problem(tube.span, seconds) or track_problem(boxes, seconds)

    def oracle(self, record: Record) -> str:
        span, track = self.truth(record)
        return in_answer_tags({"time": span, "boxes": dict(sorted(track.items()))})

    def parse(self, response: str) -> tuple | None:
        """Return the span, followed by each (second, box)."""
        tube = _read_lenient_tube(response)
        return None if tube is None else (tube.span, *tube.track.items())

    def marks(self, response: str) -> dict[str, Any]:
        tube = _read_lenient_tube(response)
        return {} if tube is None else {"span": tube.span, "boxes": tuple(tube.track.items())}

    def score(self, response: str, record: Record) -> dict[str, float]:
        predicted = _read_strict_tube(response)
        label = self.truth(record)
        temporal_iou, spatial_iou = _tube_ious(predicted, label)
        reward = TEMPORAL_WEIGHT * temporal_iou + SPATIAL_WEIGHT * spatial_iou
        return {
            "overall": reward,
            "format": float(predicted is not None),
            "accuracy": reward,
            "tiou": temporal_iou,
            "siou_strict": spatial_iou,
            "coverage": 0.0 if predicted is None else track_coverage(predicted.track, label.track),
        }

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        temporal_ious = []
        spatial_ious = []
        for response, record in zip(responses, records, strict=True):
            temporal_iou, spatial_iou = _tube_ious(_read_lenient_tube(response), self.truth(record))
            temporal_ious.append(temporal_iou)
            spatial_ious.append(spatial_iou)
        return {
            "tiou": mean(temporal_ious),
            "siou": mean(spatial_ious),
            **shares_at_thresholds("tiou", temporal_ious),
            **shares_at_thresholds("siou", spatial_ious),
        }


def _read_lenient_tube(value: Any) -> Tube | None:
    """Read a label or a free response. Boxes may also be a list, which starts at the span's first second."""
    payload = read_lenient_json(value)
    if not isinstance(payload, dict):
        return None
    span = read_span(payload)
    if span is None:
        return None
    boxes = payload.get("boxes")
    if isinstance(boxes, list):
        boxes = dict(enumerate(boxes, start=round(span[0])))
    return Tube(span, read_track(boxes))


def _read_strict_tube(response: str) -> Tube | None:
    payload = read_strict_json(response)
    if not isinstance(payload, dict):
        return None
    times = to_floats(payload.get("time"), 2)
    track = read_track(payload.get("boxes"), strict=True)
    if times is None or not track:
        return None
    start, end = times
    return Tube((start, end), track) if start <= end else None


def _tube_ious(predicted: Tube | None, label: Tube) -> tuple[float, float]:
    """Return the IoU of the spans, and the mean IoU of the boxes over the label's seconds."""
    if predicted is None:
        return 0.0, 0.0
    return span_iou(predicted.span, label.span), mean(track_ious(predicted.track, label.track))
