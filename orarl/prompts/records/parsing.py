"""Turn a row into a `Record` by its file's schema, and refuse a row that does not fit."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.data import limits
from orarl.data.columns import ANSWER_KEYS, PROBLEM_KEYS, TASK_KEYS, by_folded_name, with_metadata
from orarl.data.media.fields import media_files
from orarl.errors import InputError, brief, suggest
from orarl.prompts.records.infer_schema import ReadingSettings, infer_schema
from orarl.prompts.records.layouts import NO_ENDING, read_layout
from orarl.prompts.records.row_tasks import row_task
from orarl.runtime.refusals import refuse
from orarl.tasks import CUSTOM, TASKS, get_task
from orarl.tasks.choices import bare_letter, listed_options, options_of, with_options
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.video.masks import stored_mask
from orarl.types import Record, Schema, SourceSettings

NO_SOURCE_SETTINGS = SourceSettings()
VERDICTS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "none": False}


class BlankPrompt(InputError):
    """A row's prompt is blank, in a file that has a column for it."""


@dataclass(frozen=True)
class RecordMaker:
    """Makes the records of one file."""

    settings: ReadingSettings
    media_root: Path
    needs_label: bool = True
    needs_task: bool = True
    in_environment: bool = False  # which may speak first, so a row needs no prompt
    file: int = 0
    source_settings: SourceSettings = NO_SOURCE_SETTINGS

    def __call__(self, where: str, fields: dict[str, Any], schema: Schema) -> Record:
        cells = by_folded_name(fields)
        problem, answer, ending = read_layout(where, cells, schema)
        problem = self._checked_problem(where, fields, problem, schema)
        if answer is None and self.needs_label and stored_mask(fields) is None:
            raise InputError(_missing(where, fields, "answer", schema.answer or schema.chat, ANSWER_KEYS))
        if schema.desirable and not _is_desirable(where, cells, schema.desirable):
            answer, ending = None, NO_ENDING
        if len(schema.options) > 1:
            fields = fields | {"options": with_options(cells, schema.options)["options"]}

        name = row_task(fields, self.settings.task) or schema.task or self._without_task(where, fields)
        task = get_task(name)
        if "database" in task.reads and isinstance(fields.get("database"), str):
            fields = fields | {"database": str((self.media_root / fields["database"]).absolute())}
        record = Record(
            where=where,
            problem=problem,
            answer=answer,
            task=task.name,
            fields=fields,
            media=media_files(where, fields, problem, self.media_root),
            file=self.file,
            custom_task=name if plugins.is_reference(name) else None,
            ending=ending,
            source_settings=self.source_settings,
            schema=schema,
        )
        limits.check_text(where, "prompt", record.text)
        limits.check_text(where, "answer", answer)
        limits.check_text(where, "oracle", fields.get("oracle"))
        if isinstance(task, MultipleChoice) and self.settings.needs_options and not schema.legacy:
            self._check_options(record, cells)
        return record

    def _checked_problem(self, where: str, fields: dict[str, Any], problem: Any, schema: Schema) -> Any:
        if isinstance(problem, list):
            if not any(message["role"] == "user" for message in problem):
                raise InputError(f"{where}: no user turn comes before its reply. Add one.")
            return problem
        if isinstance(problem, str) and problem.strip():
            return problem
        if isinstance(problem, str | None):
            return self._blank_problem(where, fields, problem, schema)
        if isinstance(problem, dict):
            paths = [f"{schema.prompt[0]}.{key}" for key, value in problem.items() if isinstance(value, str)]
            raise InputError(
                f"{where}: the prompt is {brief(problem)}. Give the path to its text, as in "
                f"data.columns.prompt={paths[0] if paths else 'question.stem'}."
            )
        raise InputError(f"{where}: the prompt is {brief(problem)}. Write text, or a list of chat messages.")

    def _blank_problem(self, where: str, fields: dict[str, Any], problem: str | None, schema: Schema) -> str:
        """Only an environment takes a blank prompt. A row that has its prompt in another column is never blank."""
        cells = by_folded_name(fields)
        elsewhere = any(cells.get(key) for key in (*PROBLEM_KEYS, "instruction") if key not in schema.prompt)
        if self.in_environment and (schema.legacy or not elsewhere):
            return problem or ""
        if problem is not None and not elsewhere:
            raise BlankPrompt(f"{where}: the prompt is {brief(problem)}. Write text, or a list of chat messages.")
        message = _missing(where, fields, "prompt", " and ".join(schema.prompt), (*PROBLEM_KEYS, "instruction"))
        if not schema.prompt:
            raise InputError(message + _task_advice(fields))
        raise InputError(message) if elsewhere else BlankPrompt(message)

    def _without_task(self, where: str, fields: dict[str, Any]) -> str:
        if not self.needs_task:
            return CUSTOM
        name = next((str(fields[key]) for key in TASK_KEYS if fields.get(key) is not None), None)
        found = f"names the unknown task {name!r}.{suggest(name, TASKS)}" if name else "names no task."
        raise InputError(f"{where} {found} Set data.task to one of {', '.join(TASKS)}, or set reward.function.")

    def _check_options(self, record: Record, cells: dict[str, Any]) -> None:
        """A choice lists its options, or has their letters in its text. An image or a template may show them too."""
        if record.media or self.settings.in_template or listed_options(record.fields):
            return
        shown = [record.text, *(option.line for option in options_of(record.fields))]
        shown += [str(cells.get(column)) for column in (record.schema.context, record.schema.system) if column]
        letters = {letter.upper() for letter in re.findall(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])", "\n".join(shown))}
        if not {"A", "B"} <= letters:
            refuse(
                f"{record.where} is a choice with no options, only {brief(list(record.fields))}. Put them in a column "
                "options, or name their columns, as in 'data.columns.options=[first,second,third]'."
            )
        elif not self.settings.ignores_labels and (bare_letter(record.answer) or "A") not in letters:
            refuse(f"{record.where}: the label {brief(record.answer)} is past the last option in its text. Mend it.")


def make_record(
    where: str, fields: dict[str, Any], default_task: str | None, own_reward: bool, media_root: Path
) -> Record:
    """Read a row of a file that has passed its checks, without the other rows. No doubt is refused.

    With `own_reward`, it needs neither a task nor a label.
    """
    fields, settings = with_metadata(fields), ReadingSettings(default_task, legacy=True)
    maker = RecordMaker(settings, media_root, needs_label=not own_reward, needs_task=not own_reward)
    return maker(where, fields, infer_schema(where, [(where, fields)], settings))


def _is_desirable(where: str, cells: dict[str, Any], column: str) -> bool:
    verdict = VERDICTS.get(str(cells.get(column)).strip().lower())
    if verdict is None:
        raise InputError(f"{where}: its {column} is {brief(cells[column])}. Write true or false.")
    return verdict


def _missing(where: str, fields: dict[str, Any], field: str, column: str | None, keys: tuple[str, ...]) -> str:
    filled = brief([name for name, value in fields.items() if value is not None])
    if column:
        return (
            f"{where} has no {field}, only {filled}. This file's is in {column}: fill that in, or remove the row. "
            f"Rows in another layout need a file of their own, and data.columns.{field} chooses another column."
        )
    return (
        f"{where} has no {field}, only {filled}. Name it one of {', '.join(keys)}, or point data.columns.{field} at "
        "its column."
    )


def _task_advice(fields: dict[str, Any]) -> str:
    """Name the tasks that would read the row as it is."""
    names = by_folded_name(fields).keys()
    reading = [task for task in TASKS.values() if not names.isdisjoint(task.question_in)]
    reading = [task for task in reading if not names.isdisjoint(task.label_in)] or reading
    choices = " or ".join(f"data.task={task.name}" for task in reading)
    return f" Or set {choices}, which reads these columns as they are." if reading else ""
