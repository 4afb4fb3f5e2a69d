"""Questions about a space. Counts, distances and sizes are scored by relative accuracy, and choices by their letter.

A question has a subtype, such as `object_counting`. A suffix, as in `object_counting_single`, makes a kind of it.
"""

import re
from collections.abc import Sequence

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.choices import INSTRUCTION, find_letters, letter_of_label, strict_letter
from orarl.tasks.metrics import mean, mean_by_key
from orarl.tasks.parsing import (
    NUMBER_PATTERN,
    canonical_name,
    format_number,
    in_answer_tags,
    payload_or_text,
    strict_payload,
)
from orarl.types import Record

# Each numeric subtype, with what its instruction asks for.
NUMERIC_SUBTYPES = {
    "object_counting": "a number",
    "object_abs_distance": "a number in metres",
    "object_size_estimation": "a number in centimetres",
    "room_size_estimation": "a number in square metres",
}
CHOICE_SUBTYPES = ("object_rel_distance", "object_rel_direction", "route_planning", "obj_appearance_order")
SUBTYPES = (*NUMERIC_SUBTYPES, *CHOICE_SUBTYPES)
SUBTYPE_COLUMNS = ("original_question_type", "problem_type", "question_type", "task_name", "task", "scoring_family")
# VSI-Bench pools these kinds. The other suffixes are ReVSI's, which takes the mean of each kind and then of those.
POOLED_KINDS = ("object_rel_direction_easy", "object_rel_direction_medium", "object_rel_direction_hard")
LAST_LETTER = "H"
ACCURACY_THRESHOLDS = tuple(0.5 + 0.05 * step for step in range(10))  # 0.5, 0.55, ..., 0.95
_SIGNED_NUMBER = re.compile(rf"-?{NUMBER_PATTERN}")


class SpatialIntelligence(Task):
    """The response is a number or a letter in answer tags, as the question's subtype asks."""

    name = "spatial_intelligence"
    aliases = (
        "video_spatial_intelligence",
        "spatial_reasoning",
        "vsi",
        "vsi_bench",
        "revsi",
        "mmsi",
        "mindcube",
        *SUBTYPES,
    )
    max_new_tokens = 16
    reads = ("original_question_type",)

    def instruct(self, record: Record) -> str:
        subtype = _subtype_of(record)
        if subtype in NUMERIC_SUBTYPES:
            return f"Give only {NUMERIC_SUBTYPES[subtype]}, as in <answer>3</answer>."
        return INSTRUCTION

    def truth(self, record: Record) -> float | str:
        """Return the label's number or letter. A record without a subtype is taken for a choice."""
        subtype = _subtype_of(record)
        if subtype in NUMERIC_SUBTYPES:
            number = _first_number(str(record.answer))
            if number is None:
                raise ValueError(f"the answer {brief(record.answer)} is not a number")
            return number

        letter = letter_of_label(record.answer, record.fields, LAST_LETTER)
        if letter is None and subtype is None:
            numeric_subtypes = ", ".join(NUMERIC_SUBTYPES)
            raise ValueError(f"its label is no letter, and its question_type is not one of {numeric_subtypes}")
        if letter is None:
            letter = _last_letter(str(record.answer))
        if letter is None:
            raise ValueError(f"the answer {brief(record.answer)} is not A to {LAST_LETTER}")
        return letter

    def oracle(self, record: Record) -> str:
        label = self.truth(record)
        return in_answer_tags(label if isinstance(label, str) else format_number(label))

    def parse(self, response: str) -> float | str | None:
        return _last_letter(response) or _first_number(response)

    def score(self, response: str, record: Record) -> dict[str, float]:
        label = self.truth(record)
        predicted: float | str | None
        if isinstance(label, float):
            payload = strict_payload(response) or ""
            predicted = float(payload) if _SIGNED_NUMBER.fullmatch(payload) else None
            metric = "mra"  # mean relative accuracy
        else:
            predicted = strict_letter(response, LAST_LETTER)
            metric = "acc"
        accuracy = _accuracy(predicted, label)
        return {"overall": accuracy, "format": float(predicted is not None), "accuracy": accuracy, metric: accuracy}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return each subtype's mean, `subtype_mean` for VSI-Bench and ReVSI, and `accuracy` for MMSI and MindCube."""
        accuracies = []
        for response, record in zip(responses, records, strict=True):
            is_numeric = _subtype_of(record) in NUMERIC_SUBTYPES
            predicted = _first_number(response) if is_numeric else _last_letter(response)
            accuracies.append(_accuracy(predicted, self.truth(record)))
        by_kind = mean_by_key([_kind_of(record) for record in records], accuracies)
        by_subtype = mean_by_key([find_subtype(kind) or "other" for kind in by_kind], by_kind.values())
        return {"accuracy": mean(accuracies), "subtype_mean": mean(by_subtype.values()), **by_subtype}


def find_subtype(name: str) -> str | None:
    """Return the subtype that a canonical name is, or is a kind of."""
    for subtype in SUBTYPES:
        if name == subtype or name.startswith(f"{subtype}_"):
            return subtype
    return None


def _kind_of(record: Record) -> str:
    """Return the most specific name of a subtype in a record's columns, or "" if there is none."""
    names = [canonical_name(record.fields.get(column)) for column in SUBTYPE_COLUMNS]
    kind = max((name for name in names if find_subtype(name)), key=len, default="")
    return "object_rel_direction" if kind in POOLED_KINDS else kind


def _subtype_of(record: Record) -> str | None:
    return find_subtype(_kind_of(record))


def _first_number(text: str) -> float | None:
    match = _SIGNED_NUMBER.search(payload_or_text(text))
    return float(match[0]) if match else None


def _last_letter(text: str) -> str | None:
    letters = find_letters(text, LAST_LETTER)
    return letters[-1] if letters else None


def _accuracy(predicted: float | str | None, label: float | str) -> float:
    """Return 1 for the right letter. For a number, return the share of the thresholds that its accuracy meets."""
    if not isinstance(predicted, float) or not isinstance(label, float):
        return float(predicted == label)
    if label == 0:
        return 0.0
    relative_error = abs(predicted - label) / abs(label)
    return mean(relative_error <= 1 - threshold for threshold in ACCURACY_THRESHOLDS)
