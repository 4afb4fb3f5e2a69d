"""Follow one object, with a box for each second. The score is the mean IoU over the label's seconds."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean, shares_at_thresholds
from orarl.tasks.parsing import in_answer_tags, read_lenient_json, read_strict_json
from orarl.tasks.video.boxes import Track, read_track, track_coverage, track_ious
from orarl.tasks.video.units import track_problem
from orarl.types import Record


class Tracking(Task):
    """The response is a JSON object with a track under `boxes`."""

    name = "tracking"
    aliases = ("video_tracking", "object_tracking", "single_object_tracking", "sot")
    instruction = (
        "Give its box at each second in 0-1000 coordinates, as in "
        '<answer>{"boxes":{"1":[10,20,300,400],"2":[15,20,305,400]}}</answer>.'
    )
    max_new_tokens = 1024

    def truth(self, record: Record) -> Track:
        track = _read_lenient_track(record.answer)
        if not track:
            raise ValueError(f'the answer {brief(record.answer)} is not like {{"boxes": {{"1": [10, 20, 300, 400]}}}}')
        return track

    def wrong_units(self, record: Record, seconds: float) -> str | None:
        return track_problem(_boxes_in(read_lenient_json(record.answer)), seconds)

    def oracle(self, record: Record) -> str:
        track = self.truth(record)
        return in_answer_tags({"boxes": dict(sorted(track.items()))})

    def parse(self, response: str) -> tuple | None:
        """Return each (second, box)."""
        return tuple(_read_lenient_track(response).items()) or None

    def marks(self, response: str) -> dict[str, Any]:
        return {"boxes": self.parse(response) or ()}

    def score(self, response: str, record: Record) -> dict[str, float]:
        predicted = read_track(_boxes_in(read_strict_json(response)), strict=True)
        label = self.truth(record)
        iou = mean(track_ious(predicted, label))
        return {
            "overall": iou,
            "format": float(bool(predicted)),
            "accuracy": iou,
            "miou": iou,
            "coverage": track_coverage(predicted, label),
        }

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the average overlap and the recalls over the frames of all clips together, as GOT-10k does."""
        ious = []
        for response, record in zip(responses, records, strict=True):
            ious += track_ious(_read_lenient_track(response), self.truth(record))
        return {"ao": mean(ious), **shares_at_thresholds("recall", ious)}


def _boxes_in(payload: Any) -> Any:
    return payload.get("boxes") if isinstance(payload, dict) else None


def _read_lenient_track(value: Any) -> Track:
    return read_track(_boxes_in(read_lenient_json(value)))
