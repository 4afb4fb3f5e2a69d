"""Multiple choice. The score is 1 for the right letter."""

from collections import defaultdict
from collections.abc import Sequence
from string import ascii_uppercase

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.choices import CHOICE_KINDS, INSTRUCTION, labelled_letter, letters_in, options_of, strict_letter
from orarl.tasks.parsing import mean, tagged
from orarl.types import Record


def means_by(keys: Sequence[str], values: Sequence[float]) -> dict[str, float]:
    parts = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        parts[key].append(value)
    return {key: mean(part) for key, part in parts.items()}


def _last(record: Record) -> str:
    return ascii_uppercase[min(max(len(options_of(record.fields)), 8), 26) - 1]


class VideoQA(Task):
    name = "video_qa"
    aliases: tuple[str, ...] = (
        *("video_question_answering", "video_multiple_choice", "video_mc", "video_qa_mc", "mc"),
        "image_sequence_mc_answer_only",
    )
    max_new_tokens = 16
    instruction = INSTRUCTION
    label_kinds: tuple[str, ...] = ("letter", "option_text")  # how a label may be read, where no schema says

    def truth(self, record: Record) -> str:
        kind = record.schema.label_kind
        kinds = (kind,) if kind in CHOICE_KINDS else self.label_kinds
        if (letter := labelled_letter(record.answer, record.fields, _last(record), kinds)) is None:
            raise ValueError(f"the answer {brief(record.answer)} is not the {' or '.join(kinds)} of one option")
        return letter

    def oracle(self, record: Record) -> str:
        return tagged(self.truth(record))

    def parse(self, response: str) -> str | None:
        return next(iter(letters_in(response, "H")), None)

    def score(self, response: str, record: Record) -> dict[str, float]:
        letter = strict_letter(response, _last(record))
        right = float(letter == self.truth(record))
        return {"overall": right, "format": float(letter is not None), "accuracy": right}

    def benchmark_letter(self, response: str, last: str) -> str | None:
        """Take the first letter, as the video benchmarks' own scorers do."""
        return next(iter(letters_in(response, last)), None)

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """MLVU reports the second: the mean over its kinds of question."""
        pairs = zip(responses, records, strict=True)
        right = [self.benchmark_letter(text, _last(record)) == self.truth(record) for text, record in pairs]
        kinds = [str(record.fields.get("question_type")) for record in records]
        return {"accuracy": mean(right), "accuracy_over_types": mean(means_by(kinds, right).values())}
