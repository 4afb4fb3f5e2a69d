"""Say when something happens. The score is the IoU of two spans of time."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean, shares_at_thresholds
from orarl.tasks.parsing import (
    NUMBER_PATTERN,
    format_number,
    in_answer_tags,
    payload_or_text,
    read_lenient_json,
    strict_payload,
    to_floats,
)
from orarl.tasks.video.units import times_problem
from orarl.types import Record

Span = tuple[float, float]  # the start and the end, in seconds

# "12 to 18.5"
_STRICT_SPAN = re.compile(rf"({NUMBER_PATTERN})\s*(?:to|and)\s*({NUMBER_PATTERN})", re.IGNORECASE)
# That, or "12 s - 18.5 s"
_LENIENT_SPAN = re.compile(
    rf"({NUMBER_PATTERN})\s{{0,9}}(?:s|sec|seconds?)?\s{{0,9}}(?:to|and|[-–—])\s{{0,9}}({NUMBER_PATTERN})",
    re.IGNORECASE,
)
# "1:05" or "0:01:05.5"
_CLOCK_TIME = re.compile(
    r"(?<![\d:.])(?:(?P<hours>\d{1,2}):)?(?P<minutes>\d{1,3}):(?P<seconds>[0-5]\d(?:\.\d{1,9})?)(?![\d:])"
)


class TemporalGrounding(Task):
    """The response is a span of time, and is scored against the best of the label's spans."""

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
        return _accepted_spans(record)[0]

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        for span in _read_spans(record.answer):
            problem = times_problem(span, seconds)
            if problem:
                return problem
        return None

    def oracle(self, record: Record) -> str:
        start, end = self.truth(record)
        return in_answer_tags(f"{format_number(start)} to {format_number(end)}")

    def parse(self, response: str) -> Span | None:
        return read_span(response)

    def marks(self, response: str) -> dict[str, Any]:
        return {"span": self.parse(response)}

    def score(self, response: str, record: Record) -> dict[str, float]:
        span = _read_strict_span(response)
        if span is None:
            return {"overall": 0.0, "format": 0.0, "iou": 0.0}
        iou = _best_iou(span, record)
        return {"overall": iou, "format": 1.0, "iou": iou}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Score each response's first span, rounded to whole seconds, as TimeLens does."""
        ious = []
        for response, record in zip(responses, records, strict=True):
            span = self.parse(response)
            if span is None:
                ious.append(0.0)
            else:
                start, end = span
                ious.append(_best_iou((round(start), round(end)), record))
        return {"miou": mean(ious), **shares_at_thresholds("recall", ious)}


def span_iou(first: Span, second: Span) -> float:
    """Return the IoU of two spans of time."""
    intersection = min(first[1], second[1]) - max(first[0], second[0])
    union = (first[1] - first[0]) + (second[1] - second[0]) - intersection
    return intersection / union if intersection > 0 and union > 0 else 0.0


def read_span(value: Any) -> Span | None:
    """Read a span leniently from `[s, e]`, `{"time": [s, e]}`, `{"start": s, "end": e}` or "s to e", and sort it."""
    value = _clock_times_to_seconds(value)
    parsed = read_lenient_json(value)
    if isinstance(parsed, dict):
        parsed = parsed.get("time", [parsed.get("start"), parsed.get("end")])
    if isinstance(parsed, list) and len(parsed) == 1:
        parsed = parsed[0]
    times = to_floats(_clock_times_to_seconds(parsed), 2)
    if times is None and isinstance(value, str):
        match = _LENIENT_SPAN.search(payload_or_text(value))
        if match:
            times = to_floats(match.groups(), 2)
    return None if times is None else (min(times), max(times))


def _read_strict_span(response: str) -> Span | None:
    match = _STRICT_SPAN.fullmatch(strict_payload(response) or "")
    if match is None:
        return None
    start, end = map(float, match.groups())
    return (start, end) if start <= end else None


def _read_spans(label: Any) -> list[Span]:
    """Return a label's spans: all of a list of spans, or else the one span that it is, or else none."""
    parsed = read_lenient_json(_clock_times_to_seconds(label))
    if isinstance(parsed, dict):
        parsed = parsed.get("time")
    if isinstance(parsed, list) and len(parsed) > 1:
        spans = [span for span in map(read_span, parsed) if span]
        if len(spans) == len(parsed):
            return spans
    span = read_span(label)
    return [span] if span else []


def _accepted_spans(record: Record) -> list[Span]:
    spans = _read_spans(record.answer)
    if not spans:
        raise ValueError(f"the answer {brief(record.answer)} is not a span such as [12, 18.5], or a list of them")
    return spans


def _best_iou(span: Span, record: Record) -> float:
    return max(span_iou(span, accepted) for accepted in _accepted_spans(record))


def _clock_times_to_seconds(value: Any) -> Any:
    """Rewrite times such as 1:05 as 65, in a text or in the texts of a list."""
    if isinstance(value, str):
        return _CLOCK_TIME.sub(_write_in_seconds, value)
    if isinstance(value, list):
        return [_CLOCK_TIME.sub(_write_in_seconds, item) if isinstance(item, str) else item for item in value]
    return value


def _write_in_seconds(time: re.Match[str]) -> str:
    return format_number(3600 * int(time["hours"] or 0) + 60 * int(time["minutes"]) + float(time["seconds"]))
