"""Bring a run folder of format 1 up to date when it is resumed. `orarl.config.kept` gives it its settings."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from orarl.data import columns
from orarl.data.columns import TASK_KEYS
from orarl.data.sources import CANARY, expand
from orarl.models.files import ModelFiles
from orarl.models.template import ChatTemplate
from orarl.models.text import TextCodec
from orarl.tasks import find_task, task_of
from orarl.trainer.dataset import EMPTY, UNITS, TrainingSet, fingerprint
from orarl.trainer.identity import DATA, POOL, Identity, as_text, differences
from orarl.trainer.run_folder import RunFolder
from orarl.types import Example, Record


def upgrade_run(
    run: RunFolder,
    state: dict[str, Any],
    identity: Identity,
    training: TrainingSet,
    files: ModelFiles,
    sources: list[str],
    kept_pairs: dict[str, list[Any]],
) -> dict[str, Any]:
    """Check that the command is the run's own, rewrite its states, and record what today's checks change for it."""
    marker, codec = run.marker() | {"kept": kept_pairs}, files.codec
    kept = {key: used for key, (_, used) in kept_pairs.items()}
    changes = [f"it keeps {', '.join(f'{key}={json.dumps(value)}' for key, value in kept.items())}"] * bool(kept)
    if state["format"] == 1:  # else an earlier try was killed after it had rewritten the states
        saved = state["identity"]
        settings = {key: json.loads(value) for key, value in saved.items() if " " not in key}
        before = _trained_before(run, training)
        same_rows = fingerprint(before) == saved[DATA]
        fixes = [] if same_rows else _fixes(sources, training, codec, files.turns.template)
        saved = saved | as_text(settings | kept) | ({DATA: identity.fixed[DATA]} if same_rows or fixes else {})
        run.refuse_changes(differences(saved, identity.fixed))

        same_pool = [e.prompt for e in before] == [e.prompt for e in training.examples]
        same_pool &= not any(reason.startswith(("files", "tasks")) for reason in fixes)
        changes += fixes + [f"a new run would be refused: {text.splitlines()[0]}" for text in training.refusals[:3]]
        changes += [
            f"{len(rows)} records train without an oracle: {why}" for why, rows in training.without_oracle.items()
        ]
        if spelled := sum(bool(e.oracle and codec.pattern.search(e.oracle.written)) for e in training.examples):
            changes.append(f"oracles that spell a control token now hold it as text ({spelled})")
        watched = identity.watched | ({} if same_pool else {POOL: "as in format 1"})
        run.checkpoints.rewrite_states({"identity": identity.fixed, "watched": watched, "settled": True})
    run.record_changes(state["step"], changes)
    run.write_marker(marker)
    return run.checkpoints.state(state["step"])


def _place(where: str) -> str:
    """A record's file name and number, which stay when a project moves."""
    found = re.match(r"(.*? (?:line|row) \d+)(?::|$)", where, re.S)
    return PurePath(found[1]).name if found else where


def _trained_before(run: RunFolder, training: TrainingSet) -> list[Example]:
    """Format 1 also dropped the records whose oracle it could not use."""
    path = run.path / "dropped_rows.jsonl"
    listed = [json.loads(line)["row"] for line in path.read_bytes().splitlines()] if path.exists() else []
    here = {example.record.where for example in training.written}
    exact = {text.partition(": ")[0] for text in listed} & here
    moved = set() if exact else set(map(_place, listed))
    return [e for e in training.written if e.record.where not in exact and _place(e.record.where) not in moved]


def _fixes(sources: list[str], training: TrainingSet, codec: TextCodec, template: ChatTemplate) -> list[str]:
    """Why the same files now give other examples. With none of these reasons, it is the files that changed."""
    files = [name for source in sources for name in expand(source, "data.train_files")]
    records = [example.record for example in training.written]
    guesses = (next(filter(None, (find_task(str(r.fields.get(key))) for key in TASK_KEYS)), r.task) for r in records)
    counts = {
        "files that orarl.prepare held out are no longer trained on": sum(
            Path(name).match(CANARY) and name not in sources for name in files
        ),
        "tasks now follow data.task, not a loose column": sum(
            g != r.task for g, r in zip(guesses, records, strict=True)
        ),
        "prompts that spell a control token now hold it as text": sum(
            bool(codec.pattern.search(f"{record.text} {record.fields.get('options')}")) for record in records
        ),
        "prompts or oracles now follow the record's layout and the model's template": sum(
            template.tells_date or _is_read_anew(record) for record in records
        ),
        "tools are now offered and called as the model's template does": sum(
            bool(e.prompt.tools) for e in training.written
        )
        * template.takes_calls,
        "records without media now have the task multiple_choice": sum(r.task == "multiple_choice" for r in records),
        "files have rows in the wrong units or without a question, which are dropped": sum(
            len(training.dropped.get(reason, ())) for reason in (EMPTY, UNITS)
        ),
    }
    return [f"{reason} ({count})" for reason, count in counts.items() if count]


def _is_read_anew(record: Record) -> bool:
    """Whether it has something that format 1 left out or misread."""
    fields = {name: value for name, value in columns.by_folded_name(record.fields).items() if value is not None}
    unread = (
        *columns.SYSTEM_KEYS,
        *columns.CONTEXT_KEYS,
        *columns.OPTION_KEYS,
        *columns.LAYOUT_KEYS,
        "tools",
        "metadata",
    )
    if fields.keys() & {*unread} or len(fields.keys() & {*columns.PROBLEM_KEYS}) > 1:
        return True
    if any(isinstance(value, columns.ClassIndex) for value in fields.values()) or len(fields) < len(record.fields):
        return True
    instruction, label = task_of(record).instruct(record), str(record.answer)
    if isinstance(record.problem, str):  # format 1 gave it the instruction, and messages none
        worded = bool(record.added) and record.added != f"\n{instruction}"
        prompt = worded or (record.task != "math" and bool(instruction) and not record.added)
    else:
        turns = [*record.problem, *filter(None, [record.ending.reply])]
        prompt = bool(record.added) or any(len(turn) > 2 or not isinstance(turn["content"], str) for turn in turns)
        prompt |= bool(record.ending.begun or (record.ending.reply and record.ending.reply["content"] != record.answer))
    patterns = {"math": r"[^ -~\n]|\d[eE]|\*|(\\boxed|####).*(\\boxed|####)", "temporal_grounding": r"\d:\d"}
    return prompt or bool(re.search(patterns.get(record.task, "(?!)"), f"{label} {fields.get('solution')}", re.S))
