"""Multiple choice on a video. The score is 1 for the right letter."""

from collections.abc import Sequence
from string import ascii_uppercase

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.choices import CHOICE_KINDS, INSTRUCTION, find_letters, letter_of_label, options_of, strict_letter
from orarl.tasks.metrics import mean, mean_by_key
from orarl.tasks.parsing import in_answer_tags
from orarl.types import Record

USUAL_LAST_LETTER = "H"  # Later letters count only in a record that lists that many options.


class VideoQA(Task):
    """The response is one letter in answer tags."""

    name = "video_qa"
    aliases: tuple[str, ...] = (
        "video_question_answering",
        "video_multiple_choice",
        "video_mc",
        "video_qa_mc",
        "mc",
        "image_sequence_mc_answer_only",
    )
    instruction = INSTRUCTION
    max_new_tokens = 16
    # How a label may name an option, where the schema of its file does not say.
    label_kinds: tuple[str, ...] = ("letter", "option_text")

    def truth(self, record: Record) -> str:
        kinds = self.label_kinds
        if record.schema.label_kind in CHOICE_KINDS:
            kinds = (record.schema.label_kind,)
        letter = letter_of_label(record.answer, record.fields, _last_letter_of(record), kinds)
        if letter is None:
            raise ValueError(f"the answer {brief(record.answer)} is not the {' or '.join(kinds)} of one option")
        return letter

    def oracle(self, record: Record) -> str:
        return in_answer_tags(self.truth(record))

    def parse(self, response: str) -> str | None:
        return self.benchmark_letter(response, USUAL_LAST_LETTER)

    def score(self, response: str, record: Record) -> dict[str, float]:
        letter = strict_letter(response, _last_letter_of(record))
        accuracy = float(letter == self.truth(record))
        return {"overall": accuracy, "format": float(letter is not None), "accuracy": accuracy}

    def benchmark_letter(self, response: str, last_letter: str) -> str | None:
        """Return the letter that a free response chooses. The video benchmarks' own scorers take its first."""
        letters = find_letters(response, last_letter)
        return letters[0] if letters else None

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the accuracy, and its mean over the types of question, which MLVU reports."""
        correct = []
        for response, record in zip(responses, records, strict=True):
            correct.append(self.benchmark_letter(response, _last_letter_of(record)) == self.truth(record))
        question_types = [str(record.fields.get("question_type")) for record in records]
        accuracy_by_type = mean_by_key(question_types, correct)
        return {"accuracy": mean(correct), "accuracy_over_types": mean(accuracy_by_type.values())}


def _last_letter_of(record: Record) -> str:
    letters = ascii_uppercase[: len(options_of(record.fields))]
    return max(USUAL_LAST_LETTER, letters[-1:])
