"""Answer with a span of the passage. The score is the F1 of its words."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean
from orarl.types import Record, Thinking

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*")
_DASH, _THOUSANDS = regex.compile(r"[\p{Pd}−]"), re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# Signs and symbols, but for those that make one answer another: -5, 1.5, 1/2, C++, C#.
_IGNORED = regex.compile(
    r"(?:(?<![\w.])-?\.(?=\d)|(?<![\w-])-(?=[$€£]?\d)|(?<=\d)[./:,-](?=\d)|(?<=\b[a-z]{1,2})(?:\+\+?|#)(?![\w+]))"
    r"(*SKIP)(*FAIL)|[\p{P}\p{S}\p{Cf}]"
)


def squad_words(text: str) -> list[str]:
    """As SQuAD's own script has them."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def words(text: str) -> list[str]:
    """Without case, punctuation and articles, if anything is left. Scripts without spaces count by character."""
    text = _DASH.sub("-", unicodedata.normalize("NFKC", text).casefold())
    found = _UNSPACED.sub(lambda character: f" {character[0]} ", _IGNORED.sub("", _THOUSANDS.sub("", text))).split()
    return [word for word in found if word not in ("a", "an", "the")] or found or text.split()


def token_f1(predicted: list[str], true: list[str]) -> float:
    if not predicted or not true:
        return float(predicted == true)
    return 2 * sum((Counter(predicted) & Counter(true)).values()) / (len(predicted) + len(true))


def _labels(record: Record) -> list[str]:
    """One answer, a list of accepted ones, or SQuAD's `{"text": [...]}`."""
    value = record.answer.get("text") if isinstance(record.answer, dict) else record.answer
    answers = value if isinstance(value, list) else [value]
    if not answers or not all(isinstance(a, str | int | float) and str(a).strip() for a in answers):
        raise ValueError(f"the answer {brief(record.answer)} is not text or a list of texts")
    return [str(answer).strip() for answer in answers]


class ExtractiveQA(Task):
    name = "extractive_qa"
    max_new_tokens = 32

    def truth(self, record: Record) -> list[str]:
        return [Thinking().split(label)[1] or label for label in _labels(record)]

    def oracle(self, record: Record) -> str:
        return _labels(record)[0]

    def parse(self, response: str) -> str | None:
        return " ".join(words(response)) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        return {"overall": max(token_f1(words(response), words(answer)) for answer in self.truth(record))}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """As SQuAD's script does, so that they compare with published figures."""
        labels = [list(map(squad_words, self.truth(record))) for record in records]
        pairs = list(zip(map(squad_words, responses), labels, strict=True))
        return {
            "f1": mean(max(token_f1(given, true) for true in accepted) for given, accepted in pairs),
            "exact_match": mean(given in accepted for given, accepted in pairs),
        }
