"""Follow one object, a box per second. The score is the mean IoU over the label's seconds."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks import units
from orarl.tasks.base import Task
from orarl.tasks.parsing import lenient, mean, shares, strict_json, tagged
from orarl.tasks.video.boxes import Track, coverage, read_track, track_ious
from orarl.types import Record


def _track(payload: Any, strict: bool = False) -> Track:
    return read_track(payload.get("boxes"), strict) if isinstance(payload, dict) else {}


class Tracking(Task):
    name = "tracking"
    aliases = ("video_tracking", "object_tracking", "single_object_tracking", "sot")
    instruction = (
        "Give its box at each second in 0-1000 coordinates, as in "
        '<answer>{"boxes":{"1":[10,20,300,400],"2":[15,20,305,400]}}</answer>.'
    )
    max_new_tokens = 1024

    def truth(self, record: Record) -> Track:
        track = _track(lenient(record.answer))
        if not track:
            raise ValueError(f'the answer {brief(record.answer)} is not like {{"boxes": {{"1": [10, 20, 300, 400]}}}}')
        return track

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        found = lenient(record.answer)
        return units.of_track(found.get("boxes"), seconds) if isinstance(found, dict) else None

    def oracle(self, record: Record) -> str:
        return tagged({"boxes": dict(sorted(self.truth(record).items()))})

    def parse(self, response: str) -> tuple | None:
        return tuple(_track(lenient(response)).items()) or None

    def marks(self, response: str) -> dict[str, Any]:
        return {"boxes": self.parse(response) or ()}

    def score(self, response: str, record: Record) -> dict[str, float]:
        track, true = _track(strict_json(response), strict=True), self.truth(record)
        iou = mean(track_ious(track, true))
        return {
            "overall": iou,
            "format": float(bool(track)),
            "accuracy": iou,
            "miou": iou,
            "coverage": coverage(track, true),
        }

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """As GOT-10k does: over the frames of all clips together."""
        pairs = zip(responses, records, strict=True)
        ious = [iou for text, record in pairs for iou in track_ious(_track(lenient(text)), self.truth(record))]
        return {"ao": mean(ious), **shares("recall", ious)}
