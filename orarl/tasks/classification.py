"""Name a text's class. The classes are those of the training labels."""

import difflib
import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from orarl.data.columns import CLASS_KEYS, TEXT_KEYS
from orarl.errors import InputError, brief
from orarl.refusals import refuse
from orarl.tasks.base import Task
from orarl.tasks.parsing import mean, payload_of
from orarl.types import Record

MOST_CLASSES, CONFUSIONS = 200, 3
RARE_SHARE, TWIN_SIMILARITY = 0.02, 0.9
NONE = "no class"


def _name(label: Any) -> str:
    """A table may have saved 1 as 1.0."""
    if not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError(f"the label {brief(label)} is not the name of one class")
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(str(label).split()))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _unmarked(text: str) -> str:
    """Remove the quotes, emphasis and full stop around a folded response."""
    return text.strip("\"'`*").removesuffix(".") or text


def _named_class(response: str, classes: dict[str, str]) -> str | None:
    """Find the class that a response names. Marks around it are removed one by one, so that `A*.` is not `A`."""
    text = _folded(payload_of(response))
    for _ in range(8):
        if text in classes:
            return classes[text]
        if text.endswith("."):
            text = text[:-1]
        elif len(text) > 2 and text[0] == text[-1] and text[0] in "\"'`*":
            text = text[1:-1]
    same = [name for folded, name in classes.items() if _unmarked(folded) == _unmarked(text)]
    return same[0] if len(same) == 1 else None


def _is_misspelling(rare: str, common: str) -> bool:
    """Say whether two classes differ only in separators or by a slip. Digits, signs and prefixes tell classes apart."""
    first, second = (re.sub(r"[\s_.'\"`]|(?<=\w)-(?=\w)", "", _folded(name)) for name in (rare, common))
    if [c for c in first if not c.isalpha()] != [c for c in second if not c.isalpha()] or re.search(r"\d\W\d", rare):
        return False
    if first == second:
        return True
    if first.endswith(second) or second.endswith(first):  # as in "typical" and "atypical"
        return False
    return difflib.SequenceMatcher(None, first, second).ratio() >= TWIN_SIMILARITY


def _check_twins(counts: Counter[str], first_rows: dict[str, Record]) -> None:
    """Refuse a rare class that looks like a misspelling of a common one, as every prompt would offer it."""
    twins = [
        f"{rare!r} ({first_rows[rare].where}) beside {common!r}"
        for rare in sorted(counts)
        for common in sorted(counts)
        if 2 * counts[rare] <= counts[common]
        and counts[rare] <= max(2, RARE_SHARE * counts[common])
        and not first_rows[rare].schema.legacy
        and _is_misspelling(rare, common)
    ]
    if twins:
        listed = json.dumps(sorted(counts), ensure_ascii=False, separators=(",", ":"))
        refuse(
            f"Some rare labels look misspelled: {'; '.join(twins)}. Mend them. If they are classes of their own, set "
            f"{shlex.quote(f'data.fields.classes={listed}')}."
        )


@lru_cache(maxsize=64)
def _by_folded(classes: tuple[Any, ...]) -> dict[str, str]:
    return {_folded(name): name for name in map(_name, classes)}


def _classes(record: Record) -> dict[str, str]:
    if not isinstance(listed := record.fields.get("classes"), list) or not listed:
        raise InputError(f"{record.where}: its classes are not known. List them, as in data.fields.classes=[spam,ham].")
    return _by_folded(tuple(map(str, listed)))


class Classification(Task):
    name = "classification"
    aliases = ("text_classification",)
    question_in = TEXT_KEYS
    label_in = CLASS_KEYS
    reads, logged, max_new_tokens = ("classes",), ("macro_f1",), 8

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Labels that differ only in case or spacing are one class, under their commonest spelling."""
        labelled = [r for r in records if r.fields.get("classes") is None and isinstance(r.answer, str | int | float)]
        spellings = Counter[str]()
        for label, count in Counter(str(record.answer) for record in labelled).items():
            if label.strip():
                spellings[_name(label)] += count
        rows = {str(record.answer): record for record in reversed(labelled)}
        ranked = sorted(spellings, key=lambda name: (-spellings[name], name))
        if labelled and labelled[0].schema.legacy:  # the first of two equally common spellings was taken
            ranked = [name for name, _ in spellings.most_common()]
        names = {_folded(name): name for name in reversed(ranked)}
        counts = Counter[str]()
        for name, count in spellings.items():
            counts[names[_folded(name)]] += count
        first_rows = {names[_folded(_name(label))]: record for label, record in rows.items() if label.strip()}
        classes = sorted(counts)
        if len(classes) == 1 or len(classes) > MOST_CLASSES:
            raise InputError(
                f"The labels of {records[0].origin} have {len(classes)} different values, such as {brief(classes[0])}. "
                f"Classification takes 2 to {MOST_CLASSES}. Check data.columns.answer, or set data.fields.classes."
            )
        _check_twins(counts, first_rows)
        return {"classes": classes} if classes else {}

    def instruct(self, record: Record) -> str:
        classes = _classes(record).values()
        listed = ("; " if any("," in name for name in classes) else ", ").join(classes)
        return f"Classify this as one of: {listed}. Reply with the class alone."

    def truth(self, record: Record) -> str:
        if (name := _classes(record).get(_folded(_name(record.answer)))) is None:
            raise ValueError(
                f"the label {brief(record.answer)} is not in data.fields.classes, which follow the training labels"
            )
        return name

    def oracle(self, record: Record) -> str:
        return self.truth(record)

    def parse(self, response: str) -> str | None:
        return _unmarked(_folded(payload_of(response))) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        named = _named_class(response, _classes(record))
        right = float(named == self.truth(record))
        return {"overall": right, "format": float(named is not None), "accuracy": right}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """The F1 is averaged over the classes that are a label or a reply. A confusion is a share of all records."""
        named = (_named_class(text, _classes(record)) for text, record in zip(responses, records, strict=True))
        pairs = Counter(zip(map(self.truth, records), named, strict=True))
        uses = Counter(name for pair in pairs.elements() for name in pair if name is not None)
        wrong = Counter({pair: count for pair, count in pairs.items() if pair[0] != pair[1]})
        return {
            "accuracy": 1 - wrong.total() / len(records),
            "macro_f1": mean(2 * pairs[name, name] / count for name, count in uses.items()),
            **{
                f"{true} taken for {given or NONE}": count / len(records)
                for (true, given), count in wrong.most_common(CONFUSIONS)
            },
        }
