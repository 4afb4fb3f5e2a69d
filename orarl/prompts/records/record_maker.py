"""Turn a row into a `Record` by its file's schema, and refuse a row that does not fit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.data import limits
from orarl.data.columns import ANSWER_KEYS, PROBLEM_KEYS, TASK_KEYS, by_folded_name
from orarl.data.media.fields import media_files
from orarl.errors import InputError, brief, suggest
from orarl.prompts.records.infer_schema import ReadingSettings, infer_schema
from orarl.prompts.records.layouts import NO_ENDING, Rows, read_layout
from orarl.prompts.records.row_tasks import row_task
from orarl.runtime.refusals import refuse
from orarl.tasks import CUSTOM, TASKS, get_task
from orarl.tasks.choices import bare_letter, listed_options, options_of, with_options
from orarl.tasks.multiple_choice import MultipleChoice
from orarl.tasks.video.masks import stored_mask
from orarl.types import Record, Schema, SourceSettings

NO_SOURCE_SETTINGS = SourceSettings()
PROMPT_NAMES = (*PROBLEM_KEYS, "instruction")
BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "none": False}
_SINGLE_LETTER = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")


class BlankPrompt(InputError):
    """A row's prompt is blank, in a file that has a column for it."""


@dataclass(frozen=True)
class RecordMaker:
    """Makes the records of one file."""

    settings: ReadingSettings
    media_root: Path
    needs_label: bool = True
    needs_task: bool = True
    in_environment: bool = False  # An environment may speak first, so a row needs no prompt.
    source_index: int = 0
    source_settings: SourceSettings = NO_SOURCE_SETTINGS

    def infer_schema(self, name: str, rows: Rows, header: Iterable[str]) -> Schema:
        """Return the schema of the file, to be passed with each of its rows."""
        return infer_schema(name, rows, self.settings, header)

    def __call__(self, where: str, fields: dict[str, Any], schema: Schema) -> Record:
        """Return the record of the row `fields`, or raise `InputError`."""
        cells = by_folded_name(fields)
        problem, answer, ending = read_layout(where, cells, schema)
        problem = self._check_problem(where, fields, problem, schema)
        if answer is None and self.needs_label and stored_mask(fields) is None:
            raise InputError(_missing_field_message(where, fields, "answer", schema.answer or schema.chat))
        if schema.desirable and not _is_desirable(where, cells, schema.desirable):
            answer = None
            ending = NO_ENDING
        if len(schema.options) > 1:
            fields = fields | {"options": with_options(cells, schema.options)["options"]}

        task_name = row_task(fields, self.settings.task) or schema.task or self._fallback_task(where, fields)
        task = get_task(task_name)
        if "database" in task.reads and isinstance(fields.get("database"), str):
            database = self.media_root / fields["database"]
            fields = fields | {"database": str(database.absolute())}

        record = Record(
            where=where,
            problem=problem,
            answer=answer,
            task=task.name,
            fields=fields,
            media=media_files(where, fields, problem, self.media_root),
            file=self.source_index,
            custom_task=task_name if plugins.is_import_path(task_name) else None,
            ending=ending,
            source_settings=self.source_settings,
            schema=schema,
        )
        limits.check_text(where, "prompt", record.text)
        limits.check_text(where, "answer", answer)
        limits.check_text(where, "oracle", fields.get("oracle"))
        if isinstance(task, MultipleChoice) and self.settings.needs_options:
            self._check_options(record, cells)
        return record

    def _check_problem(self, where: str, fields: dict[str, Any], problem: Any, schema: Schema) -> Any:
        """Return the problem if it is text or messages that ask something."""
        if isinstance(problem, list):
            if not any(message["role"] == "user" for message in problem):
                raise InputError(f"{where}: no user turn comes before its response. Add one.")
            return problem
        if isinstance(problem, str) and problem.strip():
            return problem
        if isinstance(problem, str | None):
            self._check_blank_problem(where, fields, problem, schema)
            return problem or ""
        if isinstance(problem, dict):
            paths = (f"{schema.prompt[0]}.{key}" for key, value in problem.items() if isinstance(value, str))
            example = next(paths, "question.stem")
            raise InputError(
                f"{where}: the prompt is {brief(problem)}. Give the path to its text, as in "
                f"data.columns.prompt={example}."
            )
        raise InputError(_bad_prompt_message(where, problem))

    def _check_blank_problem(self, where: str, fields: dict[str, Any], problem: str | None, schema: Schema) -> None:
        """Allow a blank prompt in an environment only. A row whose prompt is in another column is never blank."""
        cells = by_folded_name(fields)
        is_in_another_column = any(cells.get(name) for name in PROMPT_NAMES if name not in schema.prompt)
        if self.in_environment and not is_in_another_column:
            return
        if problem is not None and not is_in_another_column:
            raise BlankPrompt(_bad_prompt_message(where, problem))

        message = _missing_field_message(where, fields, "prompt", " and ".join(schema.prompt))
        if not schema.prompt:
            raise InputError(message + _suggest_tasks(cells))
        if is_in_another_column:
            raise InputError(message)
        raise BlankPrompt(message)

    def _fallback_task(self, where: str, fields: dict[str, Any]) -> str:
        """Return the task of a row that has none, or refuse the row if a task must score it."""
        if not self.needs_task:
            return CUSTOM
        name = next((str(fields[key]) for key in TASK_KEYS if fields.get(key) is not None), None)
        fault = f"names the unknown task {name!r}.{suggest(name, TASKS)}" if name else "names no task."
        raise InputError(f"{where} {fault} Set data.task to one of {', '.join(TASKS)}, or set reward.function.")

    def _check_options(self, record: Record, cells: dict[str, Any]) -> None:
        """Check that a multiple-choice question lists its options, or has their letters in its text."""
        may_be_shown_elsewhere = record.media or self.settings.template_names
        if may_be_shown_elsewhere or listed_options(record.fields):
            return
        shown = [record.text]
        shown += [option.line for option in options_of(record.fields)]
        shown += [str(cells.get(column)) for column in (record.schema.context, record.schema.system) if column]
        letters = {letter.upper() for letter in _SINGLE_LETTER.findall("\n".join(shown))}
        if not letters.issuperset("AB"):
            refuse(
                f"{record.where} is a choice with no options, only {brief(list(record.fields))}. Put them in a column "
                "options, or name their columns, as in 'data.columns.options=[first,second,third]'."
            )
        elif not self.settings.ignores_labels:
            letter = bare_letter(record.answer)
            if letter and letter not in letters:
                refuse(
                    f"{record.where}: the label {brief(record.answer)} is past the last option in its text. Mend it."
                )


def _is_desirable(where: str, cells: dict[str, Any], column: str) -> bool:
    desirable = BOOLEANS.get(str(cells.get(column)).strip().lower())
    if desirable is None:
        raise InputError(f"{where}: its {column} is {brief(cells[column])}. Write true or false.")
    return desirable


def _bad_prompt_message(where: str, problem: Any) -> str:
    return f"{where}: the prompt is {brief(problem)}. Write text, or a list of chat messages."


def _missing_field_message(where: str, fields: dict[str, Any], field: str, column: str | None) -> str:
    """Say that a row has no "prompt" or no "answer". `column` is where the file's other rows have it."""
    filled = [name for name, value in fields.items() if value is not None]
    fault = f"{where} has no {field}, only {brief(filled)}."
    if column:
        return (
            f"{fault} This file's is in {column}: fill that in, or remove the row. Rows in another layout need a file "
            f"of their own, and data.columns.{field} chooses another column."
        )
    names = PROMPT_NAMES if field == "prompt" else ANSWER_KEYS
    return f"{fault} Name it one of {', '.join(names)}, or point data.columns.{field} at its column."


def _suggest_tasks(cells: dict[str, Any]) -> str:
    """Return a sentence that names the tasks which would read the row as it is, if there are any."""
    finding_question = [task for task in TASKS.values() if not cells.keys().isdisjoint(task.question_in)]
    finding_both = [task for task in finding_question if not cells.keys().isdisjoint(task.label_in)]
    tasks = finding_both or finding_question
    if not tasks:
        return ""
    choices = " or ".join(f"data.task={task.name}" for task in tasks)
    return f" Or set {choices}, which reads these columns as they are."
