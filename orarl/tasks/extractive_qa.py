"""Answer with a span of the passage. The score is the F1 of its words."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean
from orarl.types import Record, Thinking

ARTICLES = ("a", "an", "the")
_DELETE_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A character of a script that is written without spaces, with its marks.
UNSPACED_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*")
_DASH = regex.compile(r"[\p{Pd}−]")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# The signs that make one answer differ from another.
_MEANINGFUL_SIGNS = (
    r"(?<![\w.])-?\.(?=\d)",  # .5
    r"(?<![\w-])-(?=[$€£]?\d)",  # -5
    r"(?<=\d)[./:,-](?=\d)",  # 1.5, 1/2
    r"(?<=\b[a-z]{1,2})(?:\+\+?|#)(?![\w+])",  # C++, C#
)
# Any other punctuation, symbol or invisible character. (*SKIP)(*FAIL) steps over what stands before it.
_IGNORED_SIGN = regex.compile("(?:" + "|".join(_MEANINGFUL_SIGNS) + r")(*SKIP)(*FAIL)|[\p{P}\p{S}\p{Cf}]")


class ExtractiveQA(Task):
    """The response is the bare answer, and is scored against the best of the accepted ones."""

    name = "extractive_qa"
    max_new_tokens = 32

    def truth(self, record: Record) -> list[str]:
        """Return the accepted answers, each without any block of thought before it."""
        answers = []
        for label in _read_labels(record):
            _, answer = Thinking().split(label)
            answers.append(answer or label)
        return answers

    def oracle(self, record: Record) -> str:
        return _read_labels(record)[0]

    def parse(self, response: str) -> str | None:
        return " ".join(_words(response)) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        predicted = _words(response)
        return {"overall": max(_word_f1(predicted, _words(answer)) for answer in self.truth(record))}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return F1 and exact match as SQuAD's script computes them, so that they compare with published figures."""
        f1_scores = []
        exact_matches = []
        for response, record in zip(responses, records, strict=True):
            predicted = _squad_words(response)
            accepted = [_squad_words(answer) for answer in self.truth(record)]
            f1_scores.append(max(_word_f1(predicted, words) for words in accepted))
            exact_matches.append(predicted in accepted)
        return {"f1": mean(f1_scores), "exact_match": mean(exact_matches)}


def _read_labels(record: Record) -> list[str]:
    """Read a label that is one answer, a list of accepted ones, or SQuAD's `{"text": [...]}`."""
    value = record.answer.get("text") if isinstance(record.answer, dict) else record.answer
    answers = value if isinstance(value, list) else [value]
    if not answers or not all(isinstance(answer, str | int | float) and str(answer).strip() for answer in answers):
        raise ValueError(f"the answer {brief(record.answer)} is not text or a list of texts")
    return [str(answer).strip() for answer in answers]


def _words(text: str) -> list[str]:
    """Split a text into words without case, punctuation and articles. Scripts without spaces count by character."""
    folded = _DASH.sub("-", unicodedata.normalize("NFKC", text).casefold())
    bare = _IGNORED_SIGN.sub("", _THOUSANDS_SEPARATOR.sub("", folded))
    words = UNSPACED_CHARACTER.sub(r" \g<0> ", bare).split()
    if not words:
        return folded.split()  # The answer is only signs, such as "?".
    without_articles = [word for word in words if word not in ARTICLES]
    return without_articles or words  # The answer may be "A".


def _squad_words(text: str) -> list[str]:
    """Split a text into words as SQuAD's script does."""
    bare = text.lower().translate(_DELETE_ASCII_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _word_f1(predicted: list[str], expected: list[str]) -> float:
    if not predicted or not expected:
        return float(predicted == expected)
    num_shared = (Counter(predicted) & Counter(expected)).total()
    return 2 * num_shared / (len(predicted) + len(expected))
