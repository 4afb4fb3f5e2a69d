"""Decide from all rows of a file what kind of label it holds."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from orarl.data.columns import CHAT_KEYS
from orarl.errors import brief
from orarl.prompts.messages import thought_of
from orarl.prompts.records.layouts import (
    ends_in_reply,
    is_marked_start,
    is_reply,
    read_label,
    read_layout,
    read_problem,
)
from orarl.prompts.records.row_tasks import row_task
from orarl.tasks import get_task
from orarl.tasks.base import accepted_answers
from orarl.tasks.choices import CHOICE_KINDS, bare_letter, label_readings, listed_options, options_of, with_options
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.types import Schema, message_text

FoldedRows = Iterable[tuple[str, dict[str, Any]]]
Refuse = Callable[[str], None]
LONGEST_START = 200  # characters. In a whole conversation, a longer closing turn is the reply, and not its start
_NUMBER = re.compile(r"\s*[+-]?(\d[\d,]*(\.\d*)?|\.\d+)\s*")


def plain_kind(labels: Iterable[Any]) -> str:
    """Return the most general kind among the labels."""
    kinds = set()
    for label in labels:
        if "text" not in kinds or not isinstance(label, str) or "[" in label:  # else it has nothing new to show
            kinds.add(_kind_of(label))
    return next((kind for kind in ("reply", "json", "accepted", "text", "number") if kind in kinds), "none")


def _kind_of(label: Any) -> str:
    if is_reply(label):
        return "reply"
    if isinstance(label, str):
        return "number" if _NUMBER.fullmatch(label) else "text" if label.strip() else "none"
    if accepted_answers(label):
        return "accepted"
    items = label if isinstance(label, list) and label else [label]
    if all(type(item) in (int, float) for item in items):
        return "number"
    return "json" if isinstance(label, list | dict) else "text"


def choice_kind(rows: FoldedRows, schema: Schema, given: str | None, refuse: Refuse) -> str | None:
    """Return how labels name an option, or None if no row lists its options.

    A label that no reading fits says nothing of the file. It is an unusable label, unless it is a letter.
    """
    first_rows: dict[tuple[str, ...], str] = {}  # for each set of readings that fit a row, one such row
    counts = Counter[str]()
    doubts: dict[frozenset[str], str] = {}  # for two readings, a row in which they give different options
    allows_numbers = False
    for where, fields in rows:
        options = listed_options(with_options(fields, schema.options))
        label = read_label(fields, schema.answer) if schema.answer else read_layout(where, fields, schema).answer
        if not options or label is None:
            continue
        readings = label_readings(label, options)
        if isinstance(get_task(str(row_task(fields, schema.task))), MultipleChoice) or given:
            allows_numbers = True
        else:
            readings = {kind: letter for kind, letter in readings.items() if not kind.startswith("index")}
        if not readings:
            if bare_letter(label):
                refuse(f"{where}: the label {brief(label)} is past the last of its {len(options)} options. Mend it.")
            continue
        first_rows.setdefault(tuple(readings), f"{where}, whose label is {brief(label)}")
        counts.update(readings.keys())
        for kind, letter in readings.items():
            for other in readings:
                if readings[other] != letter and frozenset((kind, other)) not in doubts:
                    doubts[frozenset((kind, other))] = (
                        f"{where}: the label {brief(label)} is option {letter} with data.label_kind={kind}, and option "
                        f"{readings[other]} with data.label_kind={other}"
                    )
    if not first_rows:
        return None

    given = given if given in CHOICE_KINDS else None
    candidates = [given] if given else ["letter", "index", "option_text"]  # counting from 1 is never assumed
    fitting = [kind for kind in candidates if all(kind in kinds for kinds in first_rows)]
    if fitting:
        for pair, doubt in doubts.items():
            if pair <= set(fitting):
                refuse(f"{doubt}. Both fit all labels of the file, so set one.")
        return fitting[0]
    if not allows_numbers and not doubts:  # a mixture of video data sets, each with labels of one kind
        return "letter_or_text"
    best = max(candidates, key=counts.__getitem__)
    misfit = next(row for kinds, row in first_rows.items() if best not in kinds)
    if not given and all("index_from_1" in kinds for kinds in first_rows):
        refuse(f"{misfit}: options count from 0. If this file counts from 1, set data.label_kind=index_from_1.")
    else:
        refuse(f"{misfit}, does not fit data.label_kind={best}, by which the file is read. Use one kind of label.")
    return best


def closing_turn(rows: FoldedRows, schema: Schema, refuse: Refuse) -> str:
    """Decide whether the closing assistant turns, in rows that also have a label, are the `reply` or its `start`."""
    if schema.answer is None:
        return "reply"
    votes: dict[str, str] = {}
    for where, fields in rows:
        label = read_label(fields, schema.answer)
        if label is None or not ends_in_reply(fields.get(str(schema.chat))) or is_reply(label):
            continue
        closing = read_problem(where, fields, schema.prompt)[-1]
        if not is_marked_start(closing) and (message_text(closing).strip() or closing.get("tool_calls")):
            starts = _only_starts(closing, label, fields, whole=schema.chat in CHAT_KEYS)
            votes.setdefault("start" if starts else "reply", where)
    if len(votes) > 1:
        refuse(
            f"The closing assistant turn looks like a whole reply in {votes['reply']}, and like the start of one in "
            f"{votes['start']}. Set data.closing_turn=reply or data.closing_turn=start."
        )
    return "start" if list(votes) == ["start"] else "reply"


def _only_starts(closing: dict[str, Any], answer: Any, fields: dict[str, Any], whole: bool) -> bool:
    """Say whether a closing turn looks like the start of a reply. One that gives the answer away is the reply."""
    text = message_text(closing)
    if closing.get("tool_calls") or thought_of(closing) or (whole and len(text) > LONGEST_START):
        return False
    if re.search(r"</answer>|\\boxed\{.|#### *\S", text):
        return False
    label = str(answer).strip()
    if len(text.strip()) < len(label) and label.startswith(text.strip()) and not whole:
        return True
    # A worked solution ends with its result, and a letter stands for an option.
    labels = [*(answer if isinstance(answer, list) else [label]), *(option.text for option in options_of(fields))]
    results = {word for label in labels for word in _words(str(label))[-1:]}
    return text.strip() not in label and results.isdisjoint(_words(text))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+|\w", text.casefold().replace(",", ""))
