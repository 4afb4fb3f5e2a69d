"""Name a text's class. The classes are those of the training labels."""

import difflib
import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations
from typing import Any

from orarl.data.columns import CLASS_KEYS, TEXT_KEYS
from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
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
    """Remove case, spacing, a full stop, and quotes or emphasis on both sides. Other signs count, as in `A*`."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    bare = text.removesuffix(".")
    for _ in range(3):  # as in "**spam**"
        if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "\"'`*":
            bare = bare[1:-1]
    return bare.removesuffix(".") or text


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


def _check_twins(counts: Counter[str], records: Sequence[Record]) -> None:
    """Refuse a rare class that looks like a misspelling of a common one, as every prompt would offer it."""
    twins = []
    for rare, common in permutations(sorted(counts), 2):
        is_rare = 2 * counts[rare] <= counts[common] and counts[rare] <= max(2, RARE_SHARE * counts[common])
        if is_rare and _is_misspelling(rare, common):
            where = next(
                r.where for r in records if str(r.answer).strip() and _folded(_name(r.answer)) == _folded(rare)
            )
            twins.append(f"{rare!r} ({where}) beside {common!r}")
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
        legacy = bool(labelled) and labelled[0].schema.legacy
        ranked = list(spellings) if legacy else sorted(sorted(spellings, reverse=True), key=len)  # which wins a tie
        ranked.sort(key=spellings.__getitem__, reverse=True)
        names = {_folded(name): name for name in reversed(ranked)}
        counts = Counter[str]()
        for name, count in spellings.items():
            counts[names[_folded(name)]] += count
        classes = sorted(counts)
        if len(classes) == 1 or len(classes) > MOST_CLASSES:
            raise InputError(
                f"The labels of {records[0].origin} have {len(classes)} different values, such as {brief(classes[0])}. "
                f"Classification takes 2 to {MOST_CLASSES}. Check data.columns.answer, or set data.fields.classes."
            )
        if not legacy:
            _check_twins(counts, labelled)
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
        return _folded(payload_of(response)) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        named = _classes(record).get(self.parse(response) or "")
        right = float(named == self.truth(record))
        return {"overall": right, "format": float(named is not None), "accuracy": right}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """The F1 is averaged over the classes that are a label or a reply. A confusion is a share of all records."""
        named = (_classes(record).get(self.parse(text) or "") for text, record in zip(responses, records, strict=True))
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
