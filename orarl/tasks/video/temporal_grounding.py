"""Say when something happens. The score is the IoU of two spans of time."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks import units
from orarl.tasks.base import Task
from orarl.tasks.parsing import NUMBER, envelope, lenient, mean, numbers, payload_of, shares, tagged, written
from orarl.types import Record

Span = tuple[float, float]
_STRICT = re.compile(rf"({NUMBER})\s*(?:to|and)\s*({NUMBER})", re.I)
_LOOSE = re.compile(rf"({NUMBER})\s{{0,9}}(?:s|sec|seconds?)?\s{{0,9}}(?:to|and|[-–—])\s{{0,9}}({NUMBER})", re.I)
_CLOCK = re.compile(r"(?<![\d:.])(?:(\d{1,2}):)?(\d{1,3}):([0-5]\d(?:\.\d{1,9})?)(?![\d:])")


def _in_seconds(value: Any) -> Any:
    """With times such as 1:05 and 0:01:05 as 65."""
    if isinstance(value, list):
        return [_in_seconds(item) if isinstance(item, str) else item for item in value]
    if not isinstance(value, str):
        return value
    return _CLOCK.sub(lambda time: written(3600 * int(time[1] or 0) + 60 * int(time[2]) + float(time[3])), value)


def span_iou(a: Span, b: Span) -> float:
    overlap = max(0.0, min(a[1], b[1]) - max(a[0], b[0]))
    union = (a[1] - a[0]) + (b[1] - b[0]) - overlap
    return overlap / union if overlap > 0 and union > 0 else 0.0


def read_span(value: Any) -> Span | None:
    """A span in any of the label forms, sorted."""
    found = lenient(value := _in_seconds(value))
    if isinstance(found, dict):
        found = found.get("time", [found.get("start"), found.get("end")])
    if isinstance(found, list) and len(found) == 1:
        found = found[0]
    span = numbers(_in_seconds(found), 2)
    if span is None and isinstance(value, str) and (match := _LOOSE.search(payload_of(value))):
        span = numbers(match.groups(), 2)
    return None if span is None else (min(span), max(span))


def read_spans(label: Any) -> list[Span]:
    """Return a label's accepted spans. If one of them cannot be read, it has none."""
    found = lenient(_in_seconds(label))
    if isinstance(found, dict):
        found = found.get("time")
    if isinstance(found, list) and len(found) > 1:
        spans = [span for span in map(read_span, found) if span]
        if len(spans) == len(found):
            return spans
    span = read_span(label)
    return [span] if span else []


class TemporalGrounding(Task):
    name = "temporal_grounding"
    aliases = (
        "temporal",
        "timelens",
        "time_lens",
        "moment_retrieval",
        "temporal_localization",
        "video_temporal_grounding",
    )
    instruction = "Give the start and end in seconds, as in <answer>12 to 18.5</answer>."
    max_new_tokens = 32

    def truth(self, record: Record) -> Span:
        """Return the first accepted span, which is the oracle."""
        return self._accepted(record)[0]

    def _accepted(self, record: Record) -> list[Span]:
        spans = read_spans(record.answer)
        if not spans:
            raise ValueError(f"the answer {brief(record.answer)} is not a span such as [12, 18.5], or a list of them")
        return spans

    def _best_iou(self, span: Span, record: Record) -> float:
        return max(span_iou(span, accepted) for accepted in self._accepted(record))

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        faults = (units.of_times(span, seconds) for span in read_spans(record.answer))
        return next(filter(None, faults), None)

    def oracle(self, record: Record) -> str:
        return tagged(" to ".join(map(written, self.truth(record))))

    def parse(self, response: str) -> Span | None:
        return read_span(response)

    def marks(self, response: str) -> dict[str, Any]:
        return {"span": self.parse(response)}

    def score(self, response: str, record: Record) -> dict[str, float]:
        match = _STRICT.fullmatch(envelope(response) or "")
        if match is None or float(match[1]) > float(match[2]):
            return {"overall": 0.0, "format": 0.0, "iou": 0.0}
        iou = self._best_iou((float(match[1]), float(match[2])), record)
        return {"overall": iou, "format": 1.0, "iou": iou}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """As TimeLens does: the first span, rounded to whole seconds."""
        ious = [
            0.0 if span is None else self._best_iou((round(span[0]), round(span[1])), record)
            for span, record in zip(map(self.parse, responses), records, strict=True)
        ]
        return {"miou": mean(ious), **shares("recall", ious)}
