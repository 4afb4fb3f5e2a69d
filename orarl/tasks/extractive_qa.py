"""Answer with a span of the passage. The score is SQuAD's token F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean
from orarl.types import Record

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def token_f1(predicted: list[str], true: list[str]) -> float:
    if not predicted or not true:
        return float(predicted == true)
    return 2 * sum((Counter(predicted) & Counter(true)).values()) / (len(predicted) + len(true))


class ExtractiveQA(Task):
    name = "extractive_qa"
    max_new_tokens = 32

    def truth(self, record: Record) -> list[str]:
        """One answer, a list of accepted ones, or SQuAD's `{"text": [...]}`."""
        value = record.answer.get("text") if isinstance(record.answer, dict) else record.answer
        answers = value if isinstance(value, list) else [value]
        if not answers or not all(isinstance(a, str | int | float) and str(a).strip() for a in answers):
            raise ValueError(f"the answer {brief(record.answer)} is not text or a list of texts")
        return [str(answer).strip() for answer in answers]

    def oracle(self, record: Record) -> str:
        return self.truth(record)[0]

    def parse(self, response: str) -> str | None:
        return " ".join(words(response)) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        return {"overall": max(token_f1(words(response), words(answer)) for answer in self.truth(record))}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        pairs = list(zip(responses, records, strict=True))
        return {
            "f1": mean(self.score(*pair)["overall"] for pair in pairs),
            "exact_match": mean(words(response) in map(words, self.truth(record)) for response, record in pairs),
        }
