"""Decide, from all rows of a file, what its labels mean. The rows that these functions take have folded names."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import permutations
from typing import Any

from orarl.data.columns import CHAT_KEYS
from orarl.errors import brief
from orarl.prompts.messages import thought_of
from orarl.prompts.records.layouts import (
    Rows,
    ends_in_response,
    is_marked_prefill,
    is_response,
    read_label,
    read_layout,
    read_problem,
)
from orarl.prompts.records.row_tasks import row_task
from orarl.tasks import get_task
from orarl.tasks.base import accepted_answers
from orarl.tasks.choices import CHOICE_KINDS, bare_letter, label_readings, listed_options, options_of, with_options
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Schema, message_text

Refuse = Callable[[str], None]  # It raises, or it returns and the first reading that fits is taken.
VALUE_KINDS = ("reply", "json", "accepted", "text", "number")  # from the most general to the least
INFERRED_CHOICE_KINDS = ("letter", "index", "option_text")  # Counting from 1 is never assumed.
MAX_PREFILL_CHARACTERS = 200  # In a whole conversation, a longer closing turn is the response.
_NUMBER = re.compile(r"\s*[+-]?(\d[\d,]*(\.\d*)?|\.\d+)\s*")
_FINAL_ANSWER = re.compile(r"</answer>|\\boxed\{.|#### *\S")


def infer_value_kind(labels: Iterable[Any]) -> str:
    """Return the most general kind among labels that do not name an option."""
    kinds = set()
    for label in labels:
        # A string is more general than text only if it is a conversation saved as JSON.
        if "text" in kinds and isinstance(label, str) and "[" not in label:
            continue
        kinds.add(_value_kind(label))
    return next((kind for kind in VALUE_KINDS if kind in kinds), "none")


def _value_kind(label: Any) -> str:
    if is_response(label):
        return "reply"
    if isinstance(label, str):
        if _NUMBER.fullmatch(label):
            return "number"
        return "text" if label.strip() else "none"
    if accepted_answers(label):
        return "accepted"
    items = label if isinstance(label, list) and label else [label]
    if all(type(item) in (int, float) for item in items):
        return "number"
    return "json" if isinstance(label, list | dict) else "text"


def infer_choice_kind(
    rows: Rows, schema: Schema, refuse: Refuse, *, configured: str | None, default_task: str | None
) -> str | None:
    """Return how the labels name an option, or None if no row lists its options.

    `configured` is `data.label_kind`. Otherwise the kind is the one that fits every row. With the options
    ["1", "2", "0"], the label 1 is option B as an `index`, and option A as `option_text`. The file is refused if both
    kinds fit all its rows, but one more row with the label 0 and the options ["5", "6"] settles it.
    """
    survey = _ChoiceSurvey()
    for where, cells in rows:
        task_name = row_task(cells, default_task)
        task = get_task(task_name) if task_name else None
        if not isinstance(task, VideoQA):
            continue
        options = listed_options(with_options(cells, schema.options))
        label = read_label(cells, schema.answer) if schema.answer else read_layout(where, cells, schema).answer
        if not options or label is None:
            continue

        readings = label_readings(label, options)
        if isinstance(task, MultipleChoice) or configured:
            survey.allows_indices = True
        else:
            readings = {kind: letter for kind, letter in readings.items() if not kind.startswith("index")}

        # A label that no kind fits says nothing about the file. Unless it is a letter, it is only an unusable label.
        if readings:
            survey.add(where, label, readings)
        elif bare_letter(label):
            refuse(f"{where}: the label {brief(label)} is past the last of its {len(options)} options. Mend it.")
    return survey.decide(configured if configured in CHOICE_KINDS else None, refuse)


class _ChoiceSurvey:
    """Tallies which kinds of label fit the rows of a file of multiple-choice questions."""

    def __init__(self) -> None:
        self.example_rows: dict[tuple[str, ...], str] = {}  # for each set of kinds that fit a row, one such row
        self.row_counts: Counter[str] = Counter()  # for each kind, how many rows it fits
        self.conflicts: dict[frozenset[str], str] = {}  # for two kinds, a row in which they give different options
        self.allows_indices = False

    def add(self, where: str, label: Any, readings: dict[str, str]) -> None:
        """Count a row. `readings` maps each kind that fits its label to the letter of the option that it gives."""
        kinds = tuple(readings)
        if kinds not in self.example_rows:
            self.example_rows[kinds] = f"{where}, whose label is {brief(label)}"
        self.row_counts.update(kinds)
        for kind, other in permutations(kinds, 2):
            pair = frozenset((kind, other))
            if readings[kind] != readings[other] and pair not in self.conflicts:
                self.conflicts[pair] = (
                    f"{where}: the label {brief(label)} is option {readings[kind]} with data.label_kind={kind}, and "
                    f"option {readings[other]} with data.label_kind={other}"
                )

    def decide(self, configured: str | None, refuse: Refuse) -> str | None:
        """Return the kind that fits every row, or None if no row was counted."""
        if not self.example_rows:
            return None
        candidates = [configured] if configured else INFERRED_CHOICE_KINDS
        fitting = [kind for kind in candidates if self._fits_all_rows(kind)]
        if fitting:
            for pair, conflict in self.conflicts.items():
                if pair.issubset(fitting):
                    refuse(f"{conflict}. Both fit all labels of the file, so set one.")
            return fitting[0]
        if not self.allows_indices and not self.conflicts:  # a mixture of video data sets, each with its own kind
            return "letter_or_text"

        commonest = max(candidates, key=lambda kind: self.row_counts[kind])
        misfit = next(row for kinds, row in self.example_rows.items() if commonest not in kinds)
        if not configured and self._fits_all_rows("index_from_1"):
            refuse(f"{misfit}: options count from 0. If this file counts from 1, set data.label_kind=index_from_1.")
        else:
            refuse(
                f"{misfit}, does not fit data.label_kind={commonest}, by which the file is read. Use one kind of label."
            )
        return commonest

    def _fits_all_rows(self, kind: str) -> bool:
        return all(kind in kinds for kinds in self.example_rows)


def infer_closing_turn(rows: Rows, schema: Schema, refuse: Refuse) -> str:
    """Decide what a closing assistant turn is in rows that also have a label.

    Return "reply" if it is a whole response, and "start" if it is a prefill, from which the model goes on.
    """
    if schema.answer is None:
        return "reply"
    example_rows: dict[str, str] = {}  # for each of the two, a row that looks like it
    for where, cells in rows:
        label = read_label(cells, schema.answer)
        if label is None or not ends_in_response(cells.get(str(schema.chat))) or is_response(label):
            continue
        closing = read_problem(where, cells, schema.prompt)[-1]
        is_empty = not message_text(closing).strip() and not closing.get("tool_calls")
        if is_empty or is_marked_prefill(closing):
            continue
        is_prefill = _looks_like_prefill(closing, label, cells, in_whole_chat=schema.chat in CHAT_KEYS)
        example_rows.setdefault("start" if is_prefill else "reply", where)

    if len(example_rows) > 1:
        refuse(
            f"The closing assistant turn looks like a whole response in {example_rows['reply']}, and like the start "
            f"of one in {example_rows['start']}. Set data.closing_turn=reply or data.closing_turn=start."
        )
    return "start" if list(example_rows) == ["start"] else "reply"


def _looks_like_prefill(closing: dict[str, Any], answer: Any, cells: dict[str, Any], in_whole_chat: bool) -> bool:
    """Say whether a closing turn looks like the start of a response. One that gives the answer away does not."""
    text = message_text(closing)
    if closing.get("tool_calls") or thought_of(closing) or _FINAL_ANSWER.search(text):
        return False
    if in_whole_chat and len(text) > MAX_PREFILL_CHARACTERS:
        return False

    text = text.strip()
    label = str(answer).strip()
    if not in_whole_chat and text != label and label.startswith(text):
        return True
    if text in label:
        return False

    # A worked solution ends with its result, and a letter stands for an option's text.
    answers = list(answer) if isinstance(answer, list) else [label]
    answers += [option.text for option in options_of(cells)]
    last_words = set()
    for candidate in answers:
        last_words.update(_words(str(candidate))[-1:])
    return last_words.isdisjoint(_words(text))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+|\w", text.casefold().replace(",", ""))
