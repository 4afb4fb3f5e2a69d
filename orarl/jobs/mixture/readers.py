"""Read annotations as their authors publish them. Each reader takes a path, and yields rows in our layout."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.data.rows import mapped_row, raw_rows
from orarl.data.settings import DataConfig
from orarl.errors import InputError, brief

Rows = Iterator[tuple[str, dict[str, Any]]]  # pairs of where a row is, and the row


def read_annotations(reader: str, path: Path, folder: Path) -> Rows:
    """Yield a file's rows, with the reader that has this name or import path.

    A user's reader is a function `f(path) -> rows`, and its file is looked for in `folder`.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Paths start at the manifest's folder.")
    if reader not in READERS and not plugins.is_import_path(reader):
        raise InputError(f"reader={reader} is not one of {', '.join(READERS)}, or file.py:function.")
    try:
        if reader in READERS:
            yield from READERS[reader](path)
        else:
            yield from _read_with_user_function(reader, path, folder)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error


def _read_with_user_function(import_path: str, path: Path, folder: Path) -> Rows:
    if ".py:" in import_path:
        import_path = str(folder / import_path)
    function = plugins.load(import_path, "reader")
    for row_number, row in enumerate(function(path), 1):
        yield f"{path} row {row_number}", dict(row)


def _read_records(path: Path) -> Rows:
    """Read a file in any format that `data.train_files` takes."""
    for where, row in raw_rows(str(path), "input", DataConfig(), "train"):
        yield where, mapped_row(where, row, {})


def _read_charades_sta(path: Path) -> Rows:
    """Read lines of `ID start end##query`."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{path} line {line_number}"
        try:
            head, query = line.split("##", 1)
            video_id, start, end = head.split()
            span = [float(start), float(end)]
        except ValueError as error:
            raise InputError(f"{where}: {brief(line)} is not `ID start end##query`.") from error
        yield where, _grounding_row(f"{video_id}.mp4", query, span)


def _read_activitynet_captions(path: Path) -> Rows:
    """Read `{ID: {"timestamps": [...], "sentences": [...]}}`."""
    for _, document in _read_records(path):
        yield from _rows_by_video(path, document, spans_key="timestamps", queries_key="sentences")


def _read_timelens(path: Path) -> Rows:
    """Read TimeLens-100K's lines of `video_path` and `events`, or TimeLens-Bench's `{ID: {"spans", "queries"}}`."""
    for where, annotation in _read_records(path):
        if "events" in annotation:
            yield from _rows_by_event(where, annotation)
        else:
            yield from _rows_by_video(path, annotation, spans_key="spans", queries_key="queries")


def _rows_by_event(where: str, annotation: dict[str, Any]) -> Rows:
    try:
        for event in annotation["events"]:
            yield where, _grounding_row(annotation["video_path"], event["query"], event["span"])
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{where}: it needs a video_path, and events with a query and a span.") from error


def _rows_by_video(path: Path, document: dict[str, Any], spans_key: str, queries_key: str) -> Rows:
    """Yield a row for each query of a document that maps a video's ID to parallel lists of spans and queries."""
    for video_id, annotation in document.items():
        where = f"{path}, video {video_id}"
        try:
            for span, query in zip(annotation[spans_key], annotation[queries_key], strict=True):
                yield where, _grounding_row(f"{video_id}.mp4", query, span)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{where}: it needs as many {spans_key} as {queries_key}.") from error


def _grounding_row(video: str, query: str, span: Any) -> dict[str, Any]:
    event = " ".join(query.split()).strip(". ")
    return {"problem": f"When does this happen: {event}?", "answer": span, "videos": [video], "data_type": "video"}


READERS: dict[str, Callable[[Path], Rows]] = {
    "records": _read_records,
    "charades_sta": _read_charades_sta,
    "activitynet_captions": _read_activitynet_captions,
    "timelens": _read_timelens,
}
