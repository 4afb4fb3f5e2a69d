"""Write free text, such as a summary, a description or a translation. It is scored by its overlap with references."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import regex

from orarl.data.columns import PASSAGE_KEYS, TEXT_KEYS
from orarl.errors import InputError, brief
from orarl.runtime.grouping import group_rows
from orarl.tasks.base import Task
from orarl.tasks.extractive_qa import UNSPACED_CHARACTER
from orarl.tasks.metrics import mean
from orarl.types import Record

_WORD = regex.compile(r"[\p{L}\p{N}\p{M}]+")


class Text(Task):
    """The reward is ROUGE-L's F1, or chrF with `data.fields.metric=chrf`. The best of several references counts."""

    name = "text"
    max_new_tokens = 128
    reads = ("metric",)
    question_in = (*TEXT_KEYS, *PASSAGE_KEYS)
    label_in = ("reference", "references", "ref", "summary", "highlights", "target")

    def require(self) -> None:
        import rapidfuzz  # noqa: F401
        import sacrebleu  # noqa: F401

    def truth(self, record: Record) -> list[str]:
        _metric_name(record)
        references = record.answer if isinstance(record.answer, list) else [record.answer]
        if not references or not all(isinstance(text, str | int | float) and str(text).strip() for text in references):
            raise ValueError(f"the answer {brief(record.answer)} is not text or a list of texts")
        return [str(text).strip() for text in references]

    def oracle(self, record: Record) -> str:
        return self.truth(record)[0]

    def score(self, response: str, record: Record) -> dict[str, float]:
        metric = METRICS[_metric_name(record)]
        return {"overall": max(metric(response, reference) for reference in self.truth(record))}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the corpus figures. Records with one prompt are one segment, which has all their references."""
        import sacrebleu

        hypotheses = []
        references = []
        for indices in group_rows(map(_segment_key, records)).values():
            hypotheses.append(responses[indices[0]].strip())
            references.append([text for index in indices for text in self.truth(records[index])])
        most_references = max(map(len, references))
        streams: Any = [[texts[i] if i < len(texts) else None for texts in references] for i in range(most_references)]
        best_rouge = (
            max(rouge_l(hypothesis, text) for text in texts)
            for hypothesis, texts in zip(hypotheses, references, strict=True)
        )
        return {
            "bleu": sacrebleu.corpus_bleu(hypotheses, streams, force=True).score / 100,
            "chrf": sacrebleu.corpus_chrf(hypotheses, streams).score / 100,
            "rouge_l": mean(best_rouge),
        }


def rouge_l(response: str, reference: str) -> float:
    """Return the F1 of the longest common subsequence of words (Lin, 2004), without stemming."""
    from rapidfuzz.distance import Indel

    return Indel.normalized_similarity(_words(response), _words(reference))  # 2 * LCS / (sum of the lengths)


def chrf(response: str, reference: str) -> float:
    """Return the F-score of character n-grams (Popović, 2015), from 0 to 1."""
    import sacrebleu

    return sacrebleu.sentence_chrf(response, [reference]).score / 100


METRICS = {"rouge_l": rouge_l, "chrf": chrf}


def _metric_name(record: Record) -> str:
    name = record.fields.get("metric") or "rouge_l"
    if not isinstance(name, str) or name not in METRICS:
        raise InputError(f"{record.where}: its metric {brief(name)} is unknown. Use {' or '.join(METRICS)}.")
    return name


def _words(text: str) -> list[str]:
    """Split a text into words without case and punctuation. Scripts without spaces count by character."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(UNSPACED_CHARACTER.sub(r" \g<0> ", folded)) or folded.split()


def _segment_key(record: Record) -> tuple[Any, ...]:
    return record.prompt_text, tuple(media.source for media in record.media)
