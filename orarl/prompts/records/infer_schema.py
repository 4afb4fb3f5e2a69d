"""Decide a file's schema once, from its header and all its rows. Where two readings fit, refuse it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from orarl.data import columns
from orarl.data.columns import by_folded_name, folded
from orarl.errors import brief
from orarl.prompts.records import label_kinds
from orarl.prompts.records.layouts import asked_turns, ends_in_reply, read_label, read_problem
from orarl.prompts.records.row_tasks import claiming_task, row_task
from orarl.runtime.refusals import refuse
from orarl.tasks import get_task
from orarl.tasks.video.video_qa import VideoQA
from orarl.types import Schema

Rows = Iterable[tuple[str, dict[str, Any]]]  # where each row is, and its fields. It may be iterated several times
# Of a task's own names for its text and label, these leave no doubt.
PLAIN_NAMES = {"text", "label", "label_text", "label_name", "answerkey", "answer_key", "json"}
OPTION_COLUMNS = ("{}", "option_{}", "option{}", "choice_{}")  # with a, b, c and so on
REPLY_COLUMNS = (None, "completion", "output", "response")  # None is a conversation's closing turn


@dataclass(frozen=True)
class ReadingSettings:
    """What the settings say of one source."""

    task: str | None = None
    mapped: tuple[tuple[str, Any], ...] = ()
    label_kind: str | None = None
    closing_turn: str | None = None
    in_template: Collection[str] = ()  # the folded names that its `format_prompt` uses
    needs_options: bool = True  # False where something else words the prompt
    ignores_labels: bool = False  # as in a file to predict
    legacy: bool = False  # the first reading that fits is taken, and nothing is refused


def infer_schema(name: str, rows: Rows, settings: ReadingSettings, header: Iterable[str] = ()) -> Schema:
    """Return the schema of the file `name`. `header` has a table's columns, since its rows omit blank cells."""
    return _Inference(name, rows, settings, header).schema()


class _Inference:
    """One file's rows, with a method for each part of its schema."""

    def __init__(self, name: str, rows: Rows, settings: ReadingSettings, header: Iterable[str]) -> None:
        self.name, self.rows, self.settings = name, rows, settings
        self.mapped = {field for field, column in settings.mapped if column is not None}
        present, filled, tasks = set(header), set[str](), set[str | None]()
        for _, row in rows:
            if not filled.issuperset(row):
                present.update(row)
                filled.update(column for column, value in row.items() if value is not None)
            tasks.add(row_task(row, settings.task))
        self.filled = set(map(folded, filled)) | self.mapped
        self.present = self.filled if settings.legacy else set(map(folded, present)) | self.mapped
        self.has_rows_without_task = None in tasks
        self.tasks = [get_task(task) for task in sorted(filter(None, tasks))]

    def schema(self) -> Schema:
        prompt = self._prompt()
        chat = self._chat(prompt)
        answer = self._answer(chat)
        schema = Schema(
            prompt=prompt,
            answer=answer,
            chat=chat,
            desirable=self._desirable(answer, chat),
            system=self._one_of(columns.SYSTEM_KEYS),
            context=self._one_of(columns.CONTEXT_KEYS),
            options=self._options(answer),
            tools=self._one_of(("tools",)),
            task=self.settings.task or self._claimed_task(answer, chat),
            mapped=self.settings.mapped,
            legacy=self.settings.legacy,
        )
        if chat in prompt:
            turn = self.settings.closing_turn or label_kinds.closing_turn(self._folded_rows(), schema, self._refuse)
            schema = schema._replace(closing_turn=turn)
        return schema._replace(label_kind=self._label_kind(schema))

    def _refuse(self, message: str) -> None:
        if not self.settings.legacy:
            refuse(message)

    def _folded_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((where, by_folded_name(row)) for where, row in self.rows)

    def _values(self, column: str) -> Iterator[Any]:
        values = (read_label(fields, column) for _, fields in self._folded_rows())
        return (value for value in values if value is not None)

    def _prompt(self) -> tuple[str, ...]:
        candidates = [column for column in columns.PROBLEM_KEYS if column in self.filled]
        if candidates:
            best = candidates[0]
            for other in candidates[1:]:
                best = self._fuller_prompt(best, other)
            return (best,)
        if not self.filled.isdisjoint(("instruction", "input")):
            return tuple(column for column in columns.ALPACA_KEYS if column in self.filled)
        column = self._tasks_column("prompt", [name for task in self.tasks for name in task.question_in])
        column = column or next((name for name in columns.PROBLEM_KEYS if name in self.present), None)
        return (column,) if column else ()

    def _fuller_prompt(self, first: str, second: str) -> str:
        """Mapping a data set leaves the old column beside the new. Choose the one that says more."""
        votes: dict[str, str] = {}  # for each of the two, a row in which it does
        for where, fields in self._folded_rows():
            values = read_problem(where, fields, (first,)), read_problem(where, fields, (second,))
            if None not in values and (more := _second_says_more(*values, second in columns.CHAT_KEYS)) is not None:
                votes.setdefault(second if more else first, where)
        if len(votes) > 1:
            choices = (f"data.columns.{c if c in columns.CHAT_KEYS else 'prompt'}={c}" for c in (first, second))
            self._refuse(
                f"{self.name} has two prompts: {first} would be read in {votes[first]}, and {second} in "
                f"{votes[second]}. Set {' or '.join(choices)}."
            )
        return second if second in votes else first

    def _chat(self, prompt: tuple[str, ...]) -> str | None:
        """Find the prompt's column if it closes with an assistant turn, or else a conversation that repeats it."""
        if "instruction" in prompt or "input" in prompt:
            prompt = ("input",)
        candidates = [column for column in (*prompt, *columns.CHAT_KEYS) if column in self.filled]
        return next((column for column in candidates if any(map(ends_in_reply, self._values(column)))), None)

    def _answer(self, chat: str | None) -> str | None:
        for column in (*columns.ANSWER_KEYS, "completion"):
            if column in self.filled:
                return column
        if "reward_model" in self.filled and next(self._values(columns.VERL_ANSWER), None) is not None:
            return columns.VERL_ANSWER
        if chat or self.settings.ignores_labels:
            return None
        named = self._tasks_column("answer", [name for task in self.tasks for name in task.label_in])
        return named or next((name for name in columns.OTHER_ANSWER_KEYS if name in self.filled), None)

    def _tasks_column(self, field: str, names: Sequence[str]) -> str | None:
        """Choose among a task's names for a field. A column with a plain name counts even if all of it is blank."""
        plain = [name for name in names if name in PLAIN_NAMES and name in self.present]
        if plain:
            return next((name for name in plain if name in self.filled), plain[0])
        found = [name for name in dict.fromkeys(names) if name in self.filled]
        if len(found) > 1:  # Spider's `sql` is a parse tree of its `query`
            found = [name for name in found if not any(isinstance(v, dict) for v in self._values(name))] or found
        if len(found) > 1 and any(len({str(row.get(name)) for name in found}) > 1 for _, row in self._folded_rows()):
            choices = " or ".join(f"data.columns.{field}={name}" for name in found)
            self._refuse(f"{self.name} has several columns that may be its {field}. Set {choices}.")
        return found[0] if found else None

    def _one_of(self, names: Sequence[str]) -> str | None:
        """Choose the first of a field's names that the file has. A row must not use another in its place."""
        found = [name for name in names if name in self.filled]
        for other in found[1:]:
            where = next((at for at, row in self._folded_rows() if row.get(other) and not row.get(found[0])), None)
            if where:
                self._refuse(
                    f"{where} has {other}, where other rows have {found[0]}. Use one name, or leave a column out with "
                    f"data.columns.{other}=null or data.columns.{found[0]}=null."
                )
        return found[0] if found else None

    def _options(self, answer: str | None) -> tuple[str, ...]:
        if self.filled.issuperset(columns.OPTION_KEYS) and not any(
            all(map(row.get, columns.OPTION_KEYS)) for _, row in self._folded_rows()
        ):
            return ("options",)  # a prepared mixture keeps each source's name for them
        if column := self._one_of(columns.OPTION_KEYS):
            return (column,)
        if "options" in dict(self.settings.mapped):
            return ()
        for pattern in OPTION_COLUMNS:
            found = tuple(takewhile(self.present.__contains__, map(pattern.format, ascii_lowercase)))
            if len(found) > 1 and found[0] not in self.settings.in_template and self._is_a_choice(answer, len(found)):
                return found
        return ()

    def _is_a_choice(self, answer: str | None, count: int) -> bool:
        """With no task, columns A, B and so on are options only if every label is one of their letters."""
        if self.tasks or answer is None:
            return any(isinstance(task, VideoQA) for task in self.tasks)
        return {str(label).strip().lower() for label in self._values(answer)} <= set(ascii_lowercase[:count])

    def _desirable(self, answer: str | None, chat: str | None) -> str | None:
        """Find the column in which KTO's data says whether a reply is good."""
        if "desirable" in self.mapped:
            return "desirable"
        if answer in self.mapped:
            answer = folded(dict(self.settings.mapped)[answer])
        if self.settings.ignores_labels or answer not in REPLY_COLUMNS or not (answer or chat):
            return None
        if "kto_tag" in self.filled:
            return "kto_tag"
        if "label" not in self.filled:
            return None
        values = {str(value).strip().lower() for value in self._values("label")}
        if answer == "completion" and not values.isdisjoint(("true", "false")):
            return "label"
        if "false" in values or (answer == "completion" and "0" in values and values <= {"0", "1"}):
            self._refuse(
                f"{self.name} has replies beside a column label of {brief(sorted(values))}. If that says which replies "
                "are good, set data.columns.desirable=label. To imitate all of them, set data.columns.label=null."
            )
        return None

    def _claimed_task(self, answer: str | None, chat: str | None) -> str | None:
        """Find the task that every label is unmistakably of, as GSM8K's are."""
        column = answer or chat
        if not self.has_rows_without_task or column is None:
            return None
        claims = set()
        for where, fields in self._folded_rows():
            label = read_label(fields, column)
            if answer is None:
                label = read_problem(where, fields, (column,))[-1]["content"] if ends_in_reply(label) else None
            if label is not None and row_task(fields, None) is None:
                claims.add(claiming_task(fields, label))
            if None in claims:
                return None
        return claims.pop() if len(claims) == 1 else None

    def _label_kind(self, schema: Schema) -> str:
        if any(isinstance(task, VideoQA) for task in self.tasks) and self.settings.needs_options:
            rows = (item for item in self._folded_rows() if _is_choice(row_task(item[1], self.settings.task)))
            if not self.settings.ignores_labels:
                kind = label_kinds.choice_kind(rows, schema, self.settings.label_kind, self._refuse)
                if kind:
                    return kind
        if schema.answer is None:
            return "reply" if schema.chat else "none"
        kind = label_kinds.plain_kind(self._values(schema.answer))
        return self.settings.label_kind if self.settings.label_kind in ("accepted", "json") else kind


def _is_choice(task: str | None) -> bool:
    return task is not None and isinstance(get_task(task), VideoQA)


def _second_says_more(first: Any, second: Any, second_is_whole_chat: bool) -> bool | None:
    """Compare a row's two prompts. Return None if they say the same."""
    if not isinstance(second, list):
        return None if first == second else isinstance(first, str) and isinstance(second, str) and first in second
    turns = asked_turns(second)
    if isinstance(first, list):
        return None if len(turns) == len(asked_turns(first)) else len(turns) > len(asked_turns(first))
    if len(turns) > 1 or not second_is_whole_chat or not isinstance(turns[0]["content"], str):
        return True
    return None if turns[0]["content"].strip() == str(first).strip() else turns[0]["content"] not in str(first)
