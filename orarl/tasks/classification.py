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
from orarl.tasks.metrics import mean
from orarl.tasks.parsing import payload_or_text
from orarl.types import Record

MAX_CLASSES = 200
MAX_CLASSES_AFTER_TEXT = 10
NUM_CONFUSIONS = 3  # The benchmark reports this many of the commonest confusions.
# A class is rare beside another if it has up to this many labels, or up to this share of the other's.
RARE_COUNT = 2
RARE_SHARE = 0.02
MISSPELLING_SIMILARITY = 0.9
MAX_QUOTE_DEPTH = 3  # as in "**spam**"


class Classification(Task):
    """The response is the name of one class, and scores 1 if that is the label."""

    name = "classification"
    aliases = ("text_classification",)
    max_new_tokens = 8
    logged = ("macro_f1",)
    reads = ("classes",)
    question_in = TEXT_KEYS
    label_in = CLASS_KEYS

    def survey(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the classes. Labels that differ only in case or spacing are one, under their commonest spelling."""
        labelled = [
            record
            for record in records
            if record.fields.get("classes") is None and isinstance(record.answer, str | int | float)
        ]
        if not labelled:
            return {}
        is_legacy = labelled[0].schema.legacy
        counts = _count_classes(labelled, is_legacy)
        classes = sorted(counts)
        if len(classes) == 1 or len(classes) > MAX_CLASSES:
            raise InputError(
                f"The labels of {records[0].origin} have {len(classes)} different values, such as {brief(classes[0])}. "
                f"Classification takes 2 to {MAX_CLASSES}. Check data.columns.answer, or set data.fields.classes."
            )
        if not is_legacy:
            _check_for_misspellings(counts, labelled)
        return {"classes": classes} if classes else {}

    def instruct(self, record: Record) -> str:
        classes = _classes_of(record).values()
        separator = "; " if any("," in name for name in classes) else ", "
        return f"Classify this as one of: {separator.join(classes)}. Reply with the class alone."

    def instructs_first(self, record: Record) -> bool:
        # A clip or an image is a longer prefix to share.
        return len(_classes_of(record)) > MAX_CLASSES_AFTER_TEXT and not record.media

    def truth(self, record: Record) -> str:
        name = _classes_of(record).get(_fold(_class_name(record.answer)))
        if name is None:
            raise ValueError(
                f"the label {brief(record.answer)} is not in data.fields.classes, which follow the training labels"
            )
        return name

    def oracle(self, record: Record) -> str:
        return self.truth(record)

    def parse(self, response: str) -> str | None:
        return _fold(payload_or_text(response)) or None

    def score(self, response: str, record: Record) -> dict[str, float]:
        predicted = self._predicted_class(response, record)
        accuracy = float(predicted == self.truth(record))
        return {"overall": accuracy, "format": float(predicted is not None), "accuracy": accuracy}

    def benchmark(self, responses: Sequence[str], records: Sequence[Record]) -> dict[str, float]:
        """Return the accuracy, the F1 averaged over the classes that occur, and the commonest confusions as shares."""
        num_correct: Counter[str] = Counter()
        confusions: Counter[tuple[str, str | None]] = Counter()
        occurrences: Counter[str] = Counter()  # as a label or as a prediction, which is F1's denominator
        for response, record in zip(responses, records, strict=True):
            label = self.truth(record)
            predicted = self._predicted_class(response, record)
            occurrences[label] += 1
            if predicted is not None:
                occurrences[predicted] += 1
            if predicted == label:
                num_correct[label] += 1
            else:
                confusions[label, predicted] += 1

        metrics = {
            "accuracy": 1 - confusions.total() / len(records),
            "macro_f1": mean(2 * num_correct[name] / count for name, count in occurrences.items()),
        }
        for (label, predicted), count in confusions.most_common(NUM_CONFUSIONS):
            metrics[f"{label} taken for {predicted or 'no class'}"] = count / len(records)
        return metrics

    def _predicted_class(self, response: str, record: Record) -> str | None:
        return _classes_of(record).get(self.parse(response) or "")


def _class_name(label: Any) -> str:
    """Return a label as the name of a class. A table may have saved the class 1 as 1.0."""
    if not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError(f"the label {brief(label)} is not the name of one class")
    name = " ".join(str(label).split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", name)


def _fold(text: str) -> str:
    """Remove case, spacing, a full stop, and quotes or emphasis on both sides. Other signs count, as in `A*`."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    bare = text.removesuffix(".")
    for _ in range(MAX_QUOTE_DEPTH):
        if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "\"'`*":
            bare = bare[1:-1]
    return bare.removesuffix(".") or text


def _classes_of(record: Record) -> dict[str, str]:
    """Return a record's classes, by their folded names."""
    classes = record.fields.get("classes")
    if not isinstance(classes, list) or not classes:
        raise InputError(f"{record.where}: its classes are not known. List them, as in data.fields.classes=[spam,ham].")
    return _index_classes(tuple(map(str, classes)))


@lru_cache(maxsize=64)
def _index_classes(classes: tuple[str, ...]) -> dict[str, str]:
    return {_fold(name): name for name in map(_class_name, classes)}


def _count_classes(records: Sequence[Record], is_legacy: bool) -> Counter[str]:
    """Count the labels of each class, which is named by its commonest spelling."""
    spelling_counts: Counter[str] = Counter()
    for label, count in Counter(str(record.answer) for record in records).items():
        if label.strip():
            spelling_counts[_class_name(label)] += count

    # The sorts are stable. Of equally common spellings the shortest wins, and then the one in lower case, so that the
    # order of the records does not matter. Under `data.legacy_reading` the first in the file wins.
    spellings = list(spelling_counts)
    if not is_legacy:
        spellings.sort(reverse=True)
        spellings.sort(key=len)
    spellings.sort(key=lambda spelling: spelling_counts[spelling], reverse=True)

    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for spelling in spellings:
        name = names.setdefault(_fold(spelling), spelling)
        counts[name] += spelling_counts[spelling]
    return counts


def _check_for_misspellings(counts: Counter[str], records: Sequence[Record]) -> None:
    """Refuse a rare class that looks like a misspelling of a common one, as every prompt would offer it."""
    suspects = []
    for rare, common in permutations(sorted(counts), 2):
        max_rare_count = min(counts[common] / 2, max(RARE_COUNT, RARE_SHARE * counts[common]))
        if counts[rare] <= max_rare_count and _is_misspelling(rare, common):
            suspects.append(f"{rare!r} ({_first_record_of(rare, records).where}) beside {common!r}")
    if suspects:
        classes = json.dumps(sorted(counts), ensure_ascii=False, separators=(",", ":"))
        override = shlex.quote(f"data.fields.classes={classes}")
        refuse(
            f"Some rare labels look misspelled: {'; '.join(suspects)}. Mend them. If they are classes of their own, "
            f"set {override}."
        )


def _first_record_of(name: str, records: Sequence[Record]) -> Record:
    folded = _fold(name)
    labelled = (record for record in records if str(record.answer).strip())
    return next(record for record in labelled if _fold(_class_name(record.answer)) == folded)


def _is_misspelling(rare: str, common: str) -> bool:
    """Return whether two classes differ only in separators or by a slip. Digits, signs and prefixes tell them apart."""
    if re.search(r"\d\W\d", rare):
        return False  # Without its separator, "1.5" would be "15".
    first = _without_separators(rare)
    second = _without_separators(common)
    if _non_letters(first) != _non_letters(second):
        return False
    if first == second:
        return True
    if first.endswith(second) or second.endswith(first):
        return False  # A prefix makes another word, as in "typical" and "atypical".
    return difflib.SequenceMatcher(None, first, second).ratio() >= MISSPELLING_SIMILARITY


def _without_separators(name: str) -> str:
    return re.sub(r"[\s_.'\"`]|(?<=\w)-(?=\w)", "", _fold(name))


def _non_letters(name: str) -> list[str]:
    return [character for character in name if not character.isalpha()]
