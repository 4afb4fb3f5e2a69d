"""Decide a file's schema once, from its header and all its rows. Where two readings fit, refuse the file."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from orarl.data import columns
from orarl.data.columns import by_folded_name, fold_name
from orarl.errors import brief
from orarl.prompts.records.label_kinds import infer_choice_kind, infer_closing_turn, infer_value_kind
from orarl.prompts.records.layouts import Rows, ends_in_response, prompt_turns, read_label, read_problem
from orarl.prompts.records.row_tasks import claiming_task, row_task
from orarl.runtime.refusals import refuse
from orarl.tasks import get_task
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Schema

# A task lists several names for its text and its label. These ones can mean nothing else, unlike "topic".
UNAMBIGUOUS_NAMES = {"text", "label", "label_text", "label_name", "answerkey", "answer_key", "json"}
OPTION_COLUMN_PATTERNS = ("{}", "option_{}", "option{}", "choice_{}")  # filled with a, b, c and so on
RESPONSE_COLUMNS = ("completion", "output", "response")


@dataclass(frozen=True)
class ReadingSettings:
    """What the config says about how one source is read."""

    task: str | None = None
    mapped: tuple[tuple[str, Any], ...] = ()  # pairs of a field and its column, from `data.columns`
    label_kind: str | None = None
    closing_turn: str | None = None
    template_names: Collection[str] = ()  # the folded names that the source's `format_prompt` uses
    needs_options: bool = True  # False where other code words the prompt
    ignores_labels: bool = False  # as in a file to predict


def infer_schema(name: str, rows: Rows, settings: ReadingSettings, header: Iterable[str] = ()) -> Schema:
    """Return the schema of the file `name`. `header` lists a table's columns, since its rows omit blank cells."""
    return SchemaInference(name, rows, settings, header).infer()


class SchemaInference:
    """Holds one file's rows, and has a method that finds each part of its schema."""

    def __init__(self, name: str, rows: Rows, settings: ReadingSettings, header: Iterable[str] = ()) -> None:
        self.name = name
        self.rows = rows
        self.settings = settings

        present = set(header)
        filled: set[str] = set()
        task_names: set[str | None] = set()
        for _, row in rows:
            if not filled.issuperset(row):
                present.update(row)
                filled.update(column for column, value in row.items() if value is not None)
            task_names.add(row_task(row, settings.task))

        self.mapped = {field: column for field, column in settings.mapped if column is not None}
        self.present = {*map(fold_name, present), *self.mapped}  # all columns, blank ones included
        self.filled = {*map(fold_name, filled), *self.mapped}  # the columns that have a value in some row
        self.has_rows_without_task = None in task_names
        self.tasks = [get_task(task) for task in sorted(filter(None, task_names))]
        self.has_choice_task = any(isinstance(task, VideoQA) for task in self.tasks)

    def infer(self) -> Schema:
        """Return the schema, or raise `InputError` if two readings fit the file."""
        prompt = self._find_prompt()
        chat = self._find_chat(prompt)
        answer = self._find_answer(chat)
        schema = Schema(
            prompt=prompt,
            answer=answer,
            chat=chat,
            desirable=self._find_desirable(answer, chat),
            system=self._find_one_of(columns.SYSTEM_KEYS),
            context=self._find_one_of(columns.CONTEXT_KEYS),
            options=self._find_options(answer),
            tools=self._find_one_of(("tools",)),
            task=self.settings.task or self._find_claimed_task(answer, chat),
            mapped=self.settings.mapped,
        )
        if chat in prompt:
            closing_turn = self.settings.closing_turn or infer_closing_turn(self._folded_rows(), schema, self.refuse)
            schema = schema._replace(closing_turn=closing_turn)
        return schema._replace(label_kind=self._find_label_kind(schema))

    def refuse(self, message: str) -> None:
        """Refuse an ambiguous file. If this returns, the caller goes on with the first reading that fits."""
        refuse(message)

    def _folded_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((where, by_folded_name(row)) for where, row in self.rows)

    def _values(self, column: str) -> Iterator[Any]:
        """Yield the column's values, without its blank cells."""
        values = (read_label(cells, column) for _, cells in self._folded_rows())
        return (value for value in values if value is not None)

    def _filled_among(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name in self.filled]

    def _find_prompt(self) -> tuple[str, ...]:
        candidates = self._filled_among(columns.PROBLEM_KEYS)
        if candidates:
            best = candidates[0]
            for other in candidates[1:]:
                best = self._choose_fuller_prompt(best, other)
            return (best,)
        if self._filled_among(("instruction", "input")):
            return tuple(self._filled_among(columns.ALPACA_KEYS))

        task_names = [name for task in self.tasks for name in task.question_in]
        column = self._find_task_column("prompt", task_names)
        if column is None:  # A prompt column may be all blank, as for an environment that speaks first.
            column = next((name for name in columns.PROBLEM_KEYS if name in self.present), None)
        return (column,) if column else ()

    def _choose_fuller_prompt(self, first: str, second: str) -> str:
        """Return the one of two prompt columns that says more. `Dataset.map` leaves the old column beside the new."""
        fuller_in: dict[str, str] = {}  # for each of the two, a row in which it says more
        for where, cells in self._folded_rows():
            first_prompt = read_problem(where, cells, (first,))
            second_prompt = read_problem(where, cells, (second,))
            if first_prompt is None or second_prompt is None:
                continue
            second_is_fuller = _second_says_more(first_prompt, second_prompt, second in columns.CHAT_KEYS)
            if second_is_fuller is not None:
                fuller_in.setdefault(second if second_is_fuller else first, where)

        if len(fuller_in) > 1:
            self.refuse(
                f"{self.name} has two prompts: {first} would be read in {fuller_in[first]}, and {second} in "
                f"{fuller_in[second]}. Set {_prompt_setting(first)} or {_prompt_setting(second)}."
            )
        return second if second in fuller_in else first

    def _find_chat(self, prompt: tuple[str, ...]) -> str | None:
        """Find the prompt's column if it closes with an assistant turn, or else a conversation that repeats it."""
        if "instruction" in prompt or "input" in prompt:
            prompt = ("input",)
        for column in self._filled_among((*prompt, *columns.CHAT_KEYS)):
            if any(map(ends_in_response, self._values(column))):
                return column
        return None

    def _find_answer(self, chat: str | None) -> str | None:
        candidates = self._filled_among((*columns.ANSWER_KEYS, "completion"))
        if candidates:
            return candidates[0]
        if "reward_model" in self.filled and next(self._values(columns.VERL_ANSWER), None) is not None:
            return columns.VERL_ANSWER
        if chat or self.settings.ignores_labels:
            return None

        task_names = [name for task in self.tasks for name in task.label_in]
        task_column = self._find_task_column("answer", task_names)
        if task_column:
            return task_column
        return next(iter(self._filled_among(columns.OTHER_ANSWER_KEYS)), None)

    def _find_task_column(self, field: str, names: Sequence[str]) -> str | None:
        """Choose among the names that the file's tasks have for a field."""
        unambiguous = [name for name in names if name in UNAMBIGUOUS_NAMES and name in self.present]
        if unambiguous:  # Such a column counts even if all of it is blank.
            return (self._filled_among(unambiguous) or unambiguous)[0]

        candidates = self._filled_among(names)
        if len(candidates) > 1:  # Spider's `sql` is a parse tree of its `query`, and the text is meant.
            candidates = [name for name in candidates if not self._holds_objects(name)] or candidates
        if len(candidates) > 1 and self._differ_in_some_row(candidates):
            choices = " or ".join(f"data.columns.{field}={name}" for name in candidates)
            self.refuse(f"{self.name} has several columns that may be its {field}. Set {choices}.")
        return candidates[0] if candidates else None

    def _holds_objects(self, column: str) -> bool:
        return any(isinstance(value, dict) for value in self._values(column))

    def _differ_in_some_row(self, names: Sequence[str]) -> bool:
        values_by_row = ({str(cells.get(name)) for name in names} for _, cells in self._folded_rows())
        return any(len(values) > 1 for values in values_by_row)

    def _find_one_of(self, names: Sequence[str]) -> str | None:
        """Choose the first of a field's names that the file fills. No row may use another name in its place."""
        candidates = self._filled_among(names)
        if not candidates:
            return None
        chosen, *others = candidates
        for other in others:
            for where, cells in self._folded_rows():
                if cells.get(other) and not cells.get(chosen):
                    self.refuse(
                        f"{where} has {other}, where other rows have {chosen}. Use one name, or leave a column out "
                        f"with data.columns.{other}=null or data.columns.{chosen}=null."
                    )
                    break
        return chosen

    def _find_options(self, answer: str | None) -> tuple[str, ...]:
        """Find the column that lists all options, or else the columns that hold one each."""
        if self.filled.issuperset(columns.OPTION_KEYS):
            some_row_has_both = any(all(map(cells.get, columns.OPTION_KEYS)) for _, cells in self._folded_rows())
            if not some_row_has_both:  # A prepared mixture keeps each source's name for its options.
                return ("options",)
        column = self._find_one_of(columns.OPTION_KEYS)
        if column:
            return (column,)
        if "options" in dict(self.settings.mapped):  # data.columns.options=null
            return ()

        for pattern in OPTION_COLUMN_PATTERNS:
            names = (pattern.format(letter) for letter in ascii_lowercase)
            lettered = tuple(takewhile(lambda name: name in self.present, names))
            if len(lettered) < 2 or lettered[0] in self.settings.template_names:
                continue
            if self._is_choice_among(len(lettered), answer):
                return lettered
        return ()

    def _is_choice_among(self, option_count: int, answer: str | None) -> bool:
        """Say whether columns A, B and so on are options. With no task, every label must be one of their letters."""
        if self.tasks or answer is None:
            return self.has_choice_task
        labels = {str(label).strip().lower() for label in self._values(answer)}
        return labels <= set(ascii_lowercase[:option_count])

    def _find_desirable(self, answer: str | None, chat: str | None) -> str | None:
        """Find the column in which data for KTO says whether a response is good."""
        if "desirable" in self.mapped:
            return "desirable"
        if answer in self.mapped:
            answer = fold_name(self.mapped[answer])
        labels_are_responses = answer in RESPONSE_COLUMNS if answer else chat is not None
        if self.settings.ignores_labels or not labels_are_responses:
            return None
        if "kto_tag" in self.filled:
            return "kto_tag"
        if "label" not in self.filled:
            return None

        values = {str(value).strip().lower() for value in self._values("label")}
        is_trl_layout = answer == "completion"
        if is_trl_layout and not values.isdisjoint(("true", "false")):
            return "label"
        is_binary = "0" in values and values <= {"0", "1"}
        if "false" in values or (is_trl_layout and is_binary):
            self.refuse(
                f"{self.name} has responses beside a column label of {brief(sorted(values))}. If that says which "
                "responses are good, set data.columns.desirable=label. To imitate all of them, set "
                "data.columns.label=null."
            )
        return None

    def _find_claimed_task(self, answer: str | None, chat: str | None) -> str | None:
        """Find the task that every label unmistakably belongs to, as GSM8K's "#### 72" belongs to math."""
        column = answer or chat
        if not self.has_rows_without_task or column is None:
            return None
        claims = set()
        for where, cells in self._folded_rows():
            label = read_label(cells, column)
            if answer is None:
                label = read_problem(where, cells, (column,))[-1]["content"] if ends_in_response(label) else None
            if label is None or row_task(cells, None) is not None:
                continue
            claim = claiming_task(cells, label)
            if claim is None:
                return None
            claims.add(claim)
        return claims.pop() if len(claims) == 1 else None

    def _find_label_kind(self, schema: Schema) -> str:
        settings = self.settings
        if self.has_choice_task and settings.needs_options and not settings.ignores_labels:
            choice_kind = infer_choice_kind(
                self._folded_rows(), schema, self.refuse, configured=settings.label_kind, default_task=settings.task
            )
            if choice_kind:
                return choice_kind
        if schema.answer is None:
            return "reply" if schema.chat else "none"
        if settings.label_kind in ("accepted", "json"):
            return settings.label_kind
        return infer_value_kind(self._values(schema.answer))


def _prompt_setting(column: str) -> str:
    field = column if column in columns.CHAT_KEYS else "prompt"
    return f"data.columns.{field}={column}"


def _second_says_more(first: Any, second: Any, second_is_whole_chat: bool) -> bool | None:
    """Compare a row's two prompts, each of which is text or messages. Return None if they say the same."""
    if not isinstance(second, list):
        if first == second:
            return None
        return isinstance(first, str) and isinstance(second, str) and first in second

    second_turns = prompt_turns(second)
    if isinstance(first, list):
        first_turns = prompt_turns(first)
        if len(second_turns) == len(first_turns):
            return None
        return len(second_turns) > len(first_turns)

    if len(second_turns) > 1 or not second_is_whole_chat:
        return True
    question = second_turns[0]["content"]
    if not isinstance(question, str):
        return True
    if question.strip() == str(first).strip():
        return None
    return question not in str(first)
