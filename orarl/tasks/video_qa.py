"""Multiple choice. The score is 1 for the right letter."""

import re
from collections import defaultdict
from collections.abc import Sequence

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import envelope, mean, payload_of, tagged
from orarl.types import Record

LETTER_INSTRUCTION = "Give the letter of your choice, as in <answer>B</answer>."


def with_options(record: Record, instruction: str) -> str:
    options = record.fields.get("options") or []
    return "\n".join([record.text, *(map(str, options) if isinstance(options, list) else [str(options)]), instruction])


def letters_in(text: str, last: str) -> list[str]:
    """The letters up to `last` that stand alone. In lower case only a bare one counts, as "a" is also a word."""
    payload = payload_of(text).strip()
    bare = payload.strip("().").upper()
    return re.findall(rf"\b[A-{last}]\b", bare if len(bare) == 1 else payload)


def strict_letter(response: str, last: str) -> str | None:
    payload = (envelope(response) or "").upper()
    return payload if len(payload) == 1 and "A" <= payload <= last else None


def means_by(keys: Sequence[str], values: Sequence[float]) -> dict[str, float]:
    parts = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        parts[key].append(value)
    return {key: mean(part) for key, part in parts.items()}


class VideoQA(Task):
    name = "video_qa"
    aliases = (
        *("video_question_answering", "video_multiple_choice", "video_mc", "video_qa_mc", "multiple_choice", "mc"),
        "image_sequence_mc_answer_only",
    )
    max_new_tokens = 16

    def prompt(self, record: Record) -> str:
        return with_options(record, LETTER_INSTRUCTION)

    def truth(self, record: Record) -> str:
        text = payload_of(str(record.answer)).strip()
        if not (match := re.fullmatch(r"\(?([A-H])(?:[.):].*)?", text, re.I | re.S | re.A)):
            raise ValueError(f"the answer {brief(record.answer)} is not a letter from A to H")
        return match[1].upper()

    def oracle(self, record: Record) -> str:
        return tagged(self.truth(record))

    def parse(self, response: str) -> str | None:
        return next(iter(letters_in(response, "H")), None)

    def score(self, response: str, record: Record) -> dict[str, float]:
        letter = strict_letter(response, "H")
        right = float(letter == self.truth(record))
        return {"overall": right, "format": float(letter is not None), "accuracy": right}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """MLVU reports the second: the mean over its kinds of question."""
        right = [self.parse(text) == self.truth(record) for text, record in zip(responses, records, strict=True)]
        kinds = [str(record.fields.get("question_type")) for record in records]
        return {"accuracy": mean(right), "accuracy_over_types": mean(means_by(kinds, right).values())}
