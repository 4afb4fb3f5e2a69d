"""The records that a mixture could take, and what makes two of them the same."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from orarl.data.columns import PROBLEM_KEYS, first_value, with_metadata
from orarl.data.media.fields import ALL_KEYS, media_files, media_paths
from orarl.errors import InputError
from orarl.jobs.mixture.manifest import Source
from orarl.prompts.records.infer_schema import ReadingSettings, infer_schema
from orarl.prompts.records.record_maker import RecordMaker
from orarl.runtime.digests import text_digest
from orarl.tasks import TASKS, find_task, get_task
from orarl.types import MediaFile, Record, message_text

SHA256_LENGTH = 64  # hexadecimal digits
BENCHMARK_MEDIA_KEYS = ("media", "media_path", "path")  # a benchmark's row may also name its media under these


@dataclass(frozen=True)
class Candidate:
    """A record that the mixture could take, with what identifies it and its media."""

    identity: str  # a digest of its media, its prompt and its problem type, but never of its answer
    media: frozenset[str]  # their paths, whatever the letter case
    media_names: frozenset[str]  # those paths, and their file names and stems, by which a copy elsewhere is known
    row: dict[str, Any]  # as it is written to the output

    def shuffle_key(self, seed: int, purpose: str) -> str:
        """Return a key that sorts candidates into a seeded order, which does not depend on their order in the file."""
        salt = (seed, purpose)
        return text_digest(f"{salt}{self.identity}", SHA256_LENGTH)


class Rejection(Enum):
    """Why a well-formed record was not taken. The report counts rejections under these values."""

    NO_MEDIA_PATH = "no media path"
    MISSING_MEDIA = "media file is missing"
    UNUSABLE_LABEL = "unusable label"
    IN_BENCHMARK = "in a benchmark"
    DUPLICATE = "duplicate"
    MEDIA_AT_CAP = "media at the cap"


class Rejected(Exception):
    """A record is well formed, but cannot be trained on."""

    def __init__(self, reason: Rejection) -> None:
        super().__init__(reason.value)
        self.reason = reason


def source_records(rows: Iterable[tuple[str, dict[str, Any]]], source: Source, media_root: Path) -> Iterator[Record]:
    """Return a source's rows as records of its task. One schema is inferred from all the rows."""
    task_name = source.family or source.task
    task = find_task(task_name)
    if task is None:
        raise InputError(f"Source {source.name}: {task_name!r} is not one of {', '.join(TASKS)}.")

    tagged_rows = []
    for where, row in rows:
        problem_type = source.task
        if source.preserve_problem_type and row.get("problem_type"):
            problem_type = row["problem_type"]
        tags = {"task": task, "problem_type": problem_type, "source": source.name}
        tagged_rows.append((where, with_metadata(row | tags)))

    settings = ReadingSettings(task)
    schema = infer_schema(source.input, tagged_rows, settings)
    make_record = RecordMaker(settings, media_root)
    return (make_record(where, row, schema) for where, row in tagged_rows)


def candidate(record: Record, output_folder: Path, must_exist: bool) -> Candidate:
    """Return the record as a candidate for a file in `output_folder`, or raise `Rejected`.

    With `must_exist`, a record is rejected if one of its media files is missing.
    """
    paths_by_file = [_normalized_paths(file) for file in record.media]
    if not paths_by_file or not all(paths_by_file):
        raise Rejected(Rejection.NO_MEDIA_PATH)
    if must_exist:
        for paths in paths_by_file:
            if not all(os.path.isfile(path) for path in paths):
                raise Rejected(Rejection.MISSING_MEDIA)
    try:
        parsed_label = get_task(record.task).truth(record)
    except ValueError as error:
        raise Rejected(Rejection.UNUSABLE_LABEL) from error

    # A mixture must have one kind of label, so the label of a multiple-choice question is written as its letter.
    answer = parsed_label if record.schema.label_kind in ("option_text", "index") else record.answer
    row = _output_row(record, answer, output_folder)
    return _identify(record.media, record.text, str(record.fields["problem_type"]), row)


def benchmark_candidate(where: str, row: dict[str, Any], media_root: Path) -> Candidate:
    """Identify a benchmark's row, so that the mixture can exclude it. The row needs nothing but its media."""
    problem = first_value(row, PROBLEM_KEYS) or ""
    if isinstance(problem, list):
        problem = "\n".join(message_text(message) for message in problem)

    files = media_files(where, row, "", media_root)
    if not files:
        files = media_files(where, {"images": first_value(row, BENCHMARK_MEDIA_KEYS)}, "", media_root)
    if not files:
        raise InputError(f"{where} names no media, so it would exclude nothing. Name it videos, images or media.")
    return _identify(files, str(problem), str(row.get("problem_type", "")), row)


def _output_row(record: Record, answer: Any, output_folder: Path) -> dict[str, Any]:
    """Return the record's fields in one layout, with its media paths relative to `output_folder`."""
    media_entries: list[Any] = []
    for file in record.media:
        paths = [os.path.relpath(path, output_folder) for path in _normalized_paths(file)]
        path_or_frames = paths if isinstance(file.source, tuple) else paths[0]
        media_entries.append({"path": path_or_frames, **file.limits} if file.limits else path_or_frames)

    replaced_keys = {*PROBLEM_KEYS, *ALL_KEYS}
    row = {key: value for key, value in record.fields.items() if key not in replaced_keys}
    row["problem"] = record.problem
    row["answer"] = answer
    media_key = "images" if record.media[0].kind == "image" else "videos"
    row[media_key] = media_entries
    return row


def _identify(files: tuple[MediaFile, ...], problem: str, problem_type: str, row: dict[str, Any]) -> Candidate:
    """Return the row as a candidate whose identity ignores letter case, spacing and media placeholders."""
    media = set()
    for file in files:
        # A list of frames is known by its folder, since names such as 0001.jpg repeat from one video to the next.
        is_frame_list = isinstance(file.source, tuple)
        for path in _normalized_paths(file):
            media.add(_fold_case(os.path.dirname(path) if is_frame_list else path))

    media_names: set[str] = set()
    for path in media:
        media_names.update((path, PurePath(path).name, PurePath(path).stem))

    problem = re.sub("<image>|<video>", " ", _fold_case(problem))
    identifying_parts = [sorted(media), _collapse_spaces(problem), _collapse_spaces(_fold_case(problem_type))]
    identity = text_digest(json.dumps(identifying_parts), SHA256_LENGTH)
    return Candidate(identity, frozenset(media), frozenset(media_names), row)


def _normalized_paths(file: MediaFile) -> list[str]:
    return [os.path.normpath(path) for path in media_paths(file)]


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())
