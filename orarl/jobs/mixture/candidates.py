"""Rows that could be taken, and what makes two of them the same."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from orarl.data.columns import PROBLEM_KEYS, with_metadata
from orarl.data.media.fields import KEYS, media_files
from orarl.errors import InputError
from orarl.jobs.mixture.manifest import Source
from orarl.prompts.records.infer_schema import ReadingSettings, infer_schema
from orarl.prompts.records.parsing import RecordMaker
from orarl.tasks import TASKS, find_task, get_task
from orarl.types import MediaFile, Record, message_text


@dataclass(frozen=True)
class Candidate:
    """A record that could be taken, with what identifies it and its media."""

    identity: str
    media: frozenset[str]  # paths
    names: frozenset[str]  # those paths, and their file names and stems
    row: dict[str, Any]

    def order(self, *salt: object) -> bytes:
        return hashlib.sha256(f"{salt}{self.identity}".encode()).digest()


class Rejected(Exception):
    """A row that is well formed but cannot be trained on. The argument is the reason."""


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _paths(file: MediaFile) -> list[str]:
    sources = file.source if isinstance(file.source, tuple) else (file.source,)
    return [os.path.normpath(source) for source in sources if isinstance(source, str)]


def _describe(files: tuple[MediaFile, ...], problem: str, kind: str, row: dict[str, Any]) -> Candidate:
    """The identity never includes the answer. A list of frames goes by its folder: frames' own names repeat."""
    listed = [(_paths(file), isinstance(file.source, tuple)) for file in files]
    media = sorted({_fold(os.path.dirname(path) if frames else path) for paths, frames in listed for path in paths})
    text = " ".join(re.sub("<image>|<video>", " ", _fold(problem)).split())
    identity = hashlib.sha256(json.dumps([media, text, " ".join(_fold(kind).split())]).encode()).hexdigest()
    names = {name for path in media for name in (path, PurePath(path).name, PurePath(path).stem)}
    return Candidate(identity, frozenset(media), frozenset(names), row)


def source_records(rows: Iterable[tuple[str, dict[str, Any]]], source: Source, root: Path) -> Iterator[Record]:
    """Read all rows of a source by one schema."""
    task = find_task(source.family or source.task)
    if task is None:
        raise InputError(f"Source {source.name}: {source.family or source.task!r} is not one of {', '.join(TASKS)}.")
    named = []
    for where, row in rows:
        kind = (source.preserve_problem_type and row.get("problem_type")) or source.task
        named.append((where, with_metadata(row | {"task": task, "problem_type": kind, "source": source.name})))
    settings = ReadingSettings(task)
    schema, maker = infer_schema(source.input, named, settings), RecordMaker(settings, root)
    return (maker(where, row, schema) for where, row in named)


def candidate(record: Record, output: Path, must_exist: bool) -> Candidate:
    """The row as it will be written, with its media paths relative to the folder `output`."""
    if not record.media or not all(map(_paths, record.media)):
        raise Rejected("no media path")
    if must_exist and not all(os.path.isfile(path) for file in record.media for path in _paths(file)):
        raise Rejected("media file is missing")
    try:
        get_task(record.task).truth(record)
    except ValueError as error:
        raise Rejected("unusable label") from error
    return _describe(record.media, record.text, str(record.fields["problem_type"]), _rewritten(record, output))


def _rewritten(record: Record, output: Path) -> dict[str, Any]:
    entries: list[Any] = []
    for file in record.media:
        paths = [os.path.relpath(path, output) for path in _paths(file)]
        value = paths if isinstance(file.source, tuple) else paths[0]
        entries.append({"path": value, **file.limits} if file.limits else value)
    replaced = {*PROBLEM_KEYS, *KEYS["image"], *KEYS["video"]}
    rest = {key: value for key, value in record.fields.items() if key not in replaced}
    answer = record.answer
    if record.schema.label_kind in ("option_text", "index"):  # a mixture must have one kind of label
        answer = get_task(record.task).truth(record)
    return rest | {"problem": record.problem, "answer": answer, f"{record.media[0].kind}s": entries}


def excluded(where: str, row: dict[str, Any], root: Path) -> Candidate:
    """A benchmark's row, which needs no more than its media."""
    problem = _first(row, PROBLEM_KEYS) or ""
    text = "\n".join(map(message_text, problem)) if isinstance(problem, list) else str(problem)
    files = media_files(where, row, "", root)
    files = files or media_files(where, {"images": _first(row, ("media", "media_path", "path"))}, "", root)
    if not files:
        raise InputError(f"{where} names no media, so it would exclude nothing. Name it videos, images or media.")
    return _describe(files, text, str(row.get("problem_type", "")), row)


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
