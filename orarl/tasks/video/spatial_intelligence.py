"""Questions about a space: counts, distances and sizes, scored by relative accuracy; and choices."""

import re
from collections.abc import Sequence

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.choices import INSTRUCTION, labelled_letter, letters_in, strict_letter
from orarl.tasks.parsing import NUMBER, canonical, envelope, mean, payload_of, tagged, written
from orarl.tasks.video.video_qa import means_by
from orarl.types import Record

NUMERIC = {
    "object_counting": "",
    "object_abs_distance": " in metres",
    "object_size_estimation": " in centimetres",
    "room_size_estimation": " in square metres",
}
CHOICE = ("object_rel_distance", "object_rel_direction", "route_planning", "obj_appearance_order")
LAST = "H"
SUBTYPE_KEYS = ("original_question_type", "problem_type", "question_type", "task_name", "task", "scoring_family")
# VSI-Bench pools these. The other suffixes are ReVSI's, which takes the mean of each and then of those means.
POOLED = re.compile("(?<=^object_rel_direction)_(easy|medium|hard)$")


def stem_of(name: str) -> str | None:
    return next((stem for stem in (*NUMERIC, *CHOICE) if f"{name}_".startswith(f"{stem}_")), None)


def _kind(record: Record) -> str:
    """The subtype with its suffix; empty if it has none that we know."""
    names = (canonical(record.fields.get(key)) for key in SUBTYPE_KEYS)
    return POOLED.sub("", max(filter(stem_of, names), key=len, default=""))


def subtype(record: Record) -> str | None:
    return stem_of(_kind(record))


def relative_accuracy(predicted: float, true: float) -> float:
    """The share of the thresholds 0.5, 0.55, ... 0.95 that the relative error meets."""
    return mean(abs(predicted - true) / abs(true) <= 1 - (0.5 + 0.05 * i) for i in range(10)) if true else 0.0


def _read(text: str, numeric: bool) -> float | str | None:
    if not numeric:
        return next(reversed(letters_in(text, LAST)), None)
    match = re.search(rf"-?{NUMBER}", payload_of(text))
    return float(match[0]) if match else None


def _compare(predicted: float | str | None, true: float | str) -> float:
    if isinstance(predicted, float) and isinstance(true, float):
        return relative_accuracy(predicted, true)
    return float(predicted == true)


class SpatialIntelligence(Task):
    name = "spatial_intelligence"
    aliases = (
        "video_spatial_intelligence",
        "spatial_reasoning",
        "vsi",
        "vsi_bench",
        "revsi",
        "mmsi",
        "mindcube",
        *NUMERIC,
        *CHOICE,
    )
    max_new_tokens = 16
    reads = ("original_question_type",)

    def instruct(self, record: Record) -> str:
        if (kind := subtype(record)) in NUMERIC:
            return f"Give only a number{NUMERIC[kind]}, as in <answer>3</answer>."
        return INSTRUCTION

    def truth(self, record: Record) -> float | str:
        """With no subtype, a letter is a choice."""
        kind, text = subtype(record), str(record.answer)
        true = None if kind in NUMERIC else labelled_letter(record.answer, record.fields, LAST)
        if true is None and kind is None:
            raise ValueError(f"its label is no letter, and its question_type is not one of {', '.join(NUMERIC)}")
        if (found := true or _read(text, kind in NUMERIC)) is None:
            raise ValueError(f"the answer {brief(record.answer)} is not {'a number' if kind in NUMERIC else 'A to H'}")
        return found

    def oracle(self, record: Record) -> str:
        true = self.truth(record)
        return tagged(true if isinstance(true, str) else written(true))

    def parse(self, response: str) -> float | str | None:
        return _read(response, numeric=False) or _read(response, numeric=True)

    def score(self, response: str, record: Record) -> dict[str, float]:
        true, payload = self.truth(record), envelope(response) or ""
        predicted: float | str | None = strict_letter(response, LAST)
        if isinstance(true, float):
            predicted = float(payload) if re.fullmatch(rf"-?{NUMBER}", payload) else None
        value, kind = _compare(predicted, true), "mra" if isinstance(true, float) else "acc"
        return {"overall": value, "format": float(predicted is not None), "accuracy": value, kind: value}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """VSI-Bench and ReVSI report `subtype_mean`; MMSI and MindCube report `accuracy`."""
        pairs = zip(responses, records, strict=True)
        values = [_compare(_read(text, subtype(record) in NUMERIC), self.truth(record)) for text, record in pairs]
        by_kind = means_by(list(map(_kind, records)), values)
        by_subtype = means_by([stem_of(kind) or "other" for kind in by_kind], [*by_kind.values()])
        return {"accuracy": mean(values), "subtype_mean": mean(by_subtype.values()), **by_subtype}
