"""Explain why files that a run of format 1 trained on may now give other examples.

Each fix since that release concerns certain records. If a run has such records, other tokens are expected, and it
resumes with a note. If it has none, its files must have changed.
"""

import re
from pathlib import Path

from orarl.data import columns
from orarl.data.entries import path_of
from orarl.data.sources import CANARY, expand
from orarl.tasks import find_task, task_of
from orarl.trainer.dataset.training_set import EMPTY_PROMPT, WRONG_UNITS
from orarl.trainer.run.fingerprint import RunContents
from orarl.types import Record

# Format 1 left these columns out of the prompt.
IGNORED_COLUMNS = {
    *columns.SYSTEM_KEYS,
    *columns.CONTEXT_KEYS,
    *columns.OPTION_KEYS,
    *columns.LAYOUT_KEYS,
    "tools",
    "metadata",
}
# Labels that format 1 read in another way, by task: for maths, other characters than ASCII, exponents, products and
# two marked answers; for spans, times with a colon.
MISREAD_LABELS = {
    "math": re.compile(r"[^ -~\n]|\d[eE]|\*|(\\boxed|####).*(\\boxed|####)", re.DOTALL),
    "temporal_grounding": re.compile(r"\d:\d"),
}


def token_notes(contents: RunContents) -> list[str]:
    """Describe each fix that changes this run's prompts or labels, with the number of records or files concerned."""
    training = contents.training
    template = contents.files.turns.template
    control_token = contents.files.codec.pattern
    records = [example.record for example in training.written]

    held_out = _held_out_files(contents)
    other_task = sum(_task_in_format_1(record) != record.task for record in records)
    spelled = sum(bool(control_token.search(f"{record.text} {record.fields.get('options')}")) for record in records)
    reworded = sum(template.tells_date or _is_read_anew(record) for record in records)
    with_tools = sum(bool(example.prompt.tools) for example in training.written) if template.takes_calls else 0
    multiple_choice = sum(record.task == "multiple_choice" for record in records)
    dropped = len(training.dropped.get(EMPTY_PROMPT, ())) + len(training.dropped.get(WRONG_UNITS, ()))

    fixes = [
        (held_out, "files that orarl.prepare held out are no longer trained on"),
        (other_task, "tasks now follow data.task, not a loose column"),
        (spelled, "prompts that spell a control token now hold it as text"),
        (reworded, "prompts or oracles now follow the record's layout and the model's template"),
        (with_tools, "tools are now offered and called as the model's template does"),
        (multiple_choice, "records without media now have the task multiple_choice"),
        (dropped, "files have rows in the wrong units or without a question, which are dropped"),
    ]
    return [f"{text} ({count})" for count, text in fixes if count]


def oracle_notes(contents: RunContents) -> list[str]:
    """Describe what is different about this run's oracles. Format 1 dropped a record that had none."""
    training = contents.training
    notes = [f"{len(rows)} records train without an oracle: {why}" for why, rows in training.without_oracle.items()]
    control_token = contents.files.codec.pattern
    oracles = [example.oracle for example in training.examples if example.oracle]
    spelled = sum(bool(control_token.search(oracle.written)) for oracle in oracles)
    if spelled:
        notes.append(f"oracles that spell a control token now hold it as text ({spelled})")
    return notes


def _held_out_files(contents: RunContents) -> int:
    """Count the files that `orarl.prepare` held out, and that a training folder or glob took in."""
    sources = [path_of(entry) for entry in contents.other_settings["data.train_files"] or ()]
    count = 0
    for source in sources:
        count += sum(Path(name).match(CANARY) and name not in sources for name in expand(source, "data.train_files"))
    return count


def _task_in_format_1(record: Record) -> str:
    """Format 1 took the task from any of several columns, even against `data.task`."""
    for column in columns.TASK_KEYS:
        if task := find_task(str(record.fields.get(column))):
            return task
    return record.task


def _is_read_anew(record: Record) -> bool:
    """Tell whether a record has something that format 1 left out or misread."""
    fields = {name: value for name, value in columns.by_folded_name(record.fields).items() if value is not None}
    has_ignored_column = bool(fields.keys() & IGNORED_COLUMNS)
    has_several_prompts = len(fields.keys() & set(columns.PROBLEM_KEYS)) > 1
    has_class_index = any(isinstance(value, columns.ClassIndex) for value in fields.values())
    has_blank_or_twin_column = len(fields) < len(record.fields)
    if has_ignored_column or has_several_prompts or has_class_index or has_blank_or_twin_column:
        return True
    if _is_prompted_anew(record):
        return True
    misread_label = MISREAD_LABELS.get(record.task)
    return bool(misread_label and misread_label.search(f"{record.answer} {fields.get('solution')}"))


def _is_prompted_anew(record: Record) -> bool:
    """Format 1 added the task's instruction to a text prompt, and nothing to a list of plain messages."""
    if isinstance(record.problem, str):
        instruction = task_of(record).instruct(record)
        if record.added_text:
            return record.added_text != f"\n{instruction}"
        return bool(instruction) and record.task != "math"

    closing_turn = record.ending.label_turn
    turns = [*record.problem, closing_turn] if closing_turn else record.problem
    has_rich_turn = any(len(turn) > 2 or not isinstance(turn["content"], str) for turn in turns)  # beyond role and text
    has_other_label = bool(closing_turn and closing_turn["content"] != record.answer)
    return bool(record.added_text or record.ending.assistant_prefill) or has_rich_turn or has_other_label
