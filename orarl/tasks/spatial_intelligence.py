"""Questions about a space: counts, distances and sizes, scored by relative accuracy; and choices."""

import re
from collections.abc import Sequence

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import NUMBER, canonical, envelope, mean, payload_of, tagged, written
from orarl.tasks.video_qa import LETTER_INSTRUCTION, letters_in, means_by, strict_letter, with_options
from orarl.types import Record

NUMERIC = {
    "object_counting": "",
    "object_abs_distance": " in metres",
    "object_size_estimation": " in centimetres",
    "room_size_estimation": " in square metres",
}
CHOICE = ("object_rel_distance", "object_rel_direction", "route_planning", "obj_appearance_order")
SUBTYPE_KEYS = ("problem_type", "question_type", "task_name", "task", "scoring_family")


def subtype(record: Record) -> str | None:
    names = (re.sub("(?<=^object_rel_direction).*", "", canonical(record.fields.get(key))) for key in SUBTYPE_KEYS)
    return next((name for name in names if name in NUMERIC or name in CHOICE), None)


def relative_accuracy(predicted: float, true: float) -> float:
    """The share of the thresholds 0.5, 0.55, ... 0.95 that the relative error meets."""
    return mean(abs(predicted - true) / abs(true) <= 1 - (0.5 + 0.05 * i) for i in range(10)) if true else 0.0


def _read(text: str, numeric: bool) -> float | str | None:
    if not numeric:
        return next(reversed(letters_in(text, "D")), None)
    match = re.search(rf"-?{NUMBER}", payload_of(text))
    return float(match[0]) if match else None


def _compare(predicted: float | str | None, true: float | str) -> float:
    if isinstance(predicted, float) and isinstance(true, float):
        return relative_accuracy(predicted, true)
    return float(predicted == true)


class SpatialIntelligence(Task):
    name = "spatial_intelligence"
    aliases = ("video_spatial_intelligence", "spatial_reasoning", "vsi", "vsi_bench", *NUMERIC, *CHOICE)
    max_new_tokens = 16

    def prompt(self, record: Record) -> str:
        if (kind := subtype(record)) in NUMERIC:
            return f"{record.text}\nGive only a number{NUMERIC[kind]}, as in <answer>3</answer>."
        return with_options(record, LETTER_INSTRUCTION)

    def truth(self, record: Record) -> float | str:
        if (kind := subtype(record)) is None:
            raise ValueError(f"its question_type is not one of {', '.join((*NUMERIC, *CHOICE))}")
        if (true := _read(str(record.answer), kind in NUMERIC)) is None:
            raise ValueError(f"the answer {brief(record.answer)} is not {'a number' if kind in NUMERIC else 'A to D'}")
        return true

    def oracle(self, record: Record) -> str:
        true = self.truth(record)
        return tagged(true if isinstance(true, str) else written(true))

    def parse(self, response: str) -> float | str | None:
        return _read(response, numeric=False) or _read(response, numeric=True)

    def score(self, response: str, record: Record) -> dict[str, float]:
        true, payload = self.truth(record), envelope(response) or ""
        predicted: float | str | None = strict_letter(response, "D")
        if isinstance(true, float):
            predicted = float(payload) if re.fullmatch(rf"-?{NUMBER}", payload) else None
        value, kind = _compare(predicted, true), "mra" if isinstance(true, float) else "acc"
        return {"overall": value, "format": float(predicted is not None), "accuracy": value, kind: value}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """VSI-Bench reports `subtype_mean`; MMSI and MindCube report `accuracy`."""
        kinds = [str(subtype(record)) for record in records]
        rows = zip(responses, kinds, records, strict=True)
        values = [_compare(_read(text, kind in NUMERIC), self.truth(record)) for text, kind, record in rows]
        by_subtype = means_by(kinds, values)
        return {"accuracy": mean(values), "subtype_mean": mean(by_subtype.values()), **by_subtype}
