"""Annotations as their authors publish them. A reader takes a path, and yields rows in our own layout."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.data.settings import DataConfig
from orarl.data.sources import read_rows
from orarl.errors import InputError, brief

Rows = Iterator[tuple[str, dict[str, Any]]]  # where the row is, and the row


def records(path: Path) -> Rows:
    return read_rows(str(path), "input", DataConfig())


def _moment(video: str, query: str, span: Any) -> dict[str, Any]:
    problem = f"When does this happen: {' '.join(query.split()).strip('. ')}?"
    return {"problem": problem, "answer": span, "videos": [video], "data_type": "video"}


def charades_sta(path: Path) -> Rows:
    """Lines of `ID start end##query`."""
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                head, query = line.split("##", 1)
                video, start, end = head.split()
                yield f"{path} line {number}", _moment(f"{video}.mp4", query, [float(start), float(end)])
            except ValueError as error:
                raise InputError(f"{path} line {number}: {brief(line)} is not `ID start end##query`.") from error


def _by_video(path: Path, document: dict[str, Any], spans: str, queries: str) -> Rows:
    for video, entry in document.items():
        try:
            pairs = zip(entry[spans], entry[queries], strict=True)
            rows = [_moment(f"{video}.mp4", query, span) for span, query in pairs]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{path}, video {video}: it needs as many {spans} as {queries}.") from error
        yield from ((f"{path}, video {video}", row) for row in rows)


def activitynet_captions(path: Path) -> Rows:
    """`{video: {"timestamps": [...], "sentences": [...]}}`."""
    for _, document in records(path):
        yield from _by_video(path, document, "timestamps", "sentences")


def timelens(path: Path) -> Rows:
    """TimeLens-100K's lines of `video_path` and `events`, or TimeLens-Bench's `{video: {"spans", "queries"}}`."""
    for where, row in records(path):
        if "events" not in row:
            yield from _by_video(path, row, "spans", "queries")
            continue
        try:
            moments = [_moment(row["video_path"], event["query"], event["span"]) for event in row["events"]]
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{where}: it needs a video_path, and events with a query and a span.") from error
        yield from ((where, moment) for moment in moments)


READERS: dict[str, Callable[[Path], Rows]] = {
    f.__name__: f for f in (records, charades_sta, activitynet_captions, timelens)
}


def read(reader: str, path: Path, folder: Path) -> Rows:
    """A user's reader, `f(path) -> rows`, is named relative to `folder`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Paths start at the manifest's folder.")
    if reader not in READERS and not plugins.is_reference(reader):
        raise InputError(f"reader={reader} is not one of {', '.join(READERS)}, or file.py:function.")
    try:
        if reader in READERS:
            yield from READERS[reader](path)
        else:
            function = plugins.load(str(folder / reader) if ".py:" in reader else reader, "reader")
            yield from ((f"{path} row {number}", dict(row)) for number, row in enumerate(function(path), 1))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
