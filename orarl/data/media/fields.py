"""Find a record's images or videos, in any of the ways that files name them."""

import re
from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.types import MediaFile, Messages

IMAGE_KEYS = ("images", "image", "image_path")
VIDEO_KEYS = ("videos", "video", "video_path")
KEYS_BY_KIND = {"image": IMAGE_KEYS, "video": VIDEO_KEYS}
ALL_KEYS = frozenset(IMAGE_KEYS + VIDEO_KEYS)

# An image or a video may be an object, as in {"path": "a.mp4", "fps": 1}. These are the keys that we read in it.
SOURCE_KEYS = ("bytes", "path", "video", "image", "video_path", "image_path", "file_name")
LIMIT_KEYS = ("fps", "video_fps", "min_pixels", "max_pixels", "total_pixels", "max_frames")
MAX_LIMIT_VALUE = 1e15

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)$", re.I)
_URL_SCHEME = re.compile(r"[a-z][a-z0-9+]+://|data:", re.I)


def media_files(where: str, fields: dict[str, Any], problem: str | Messages, root: Path) -> tuple[MediaFile, ...]:
    """Return the images or the videos that a record names, in its fields or else in its messages.

    Relative paths start at `root`. No file is opened.
    """
    if isinstance(problem, str) and ALL_KEYS.isdisjoint(fields):
        return ()
    files = []
    for kind in KEYS_BY_KIND:
        entries = _entries_in_fields(fields, kind) or _entries_in_messages(problem, kind)
        files += [_parse_entry(where, kind, entry, root) for entry in entries]
    if len({file.kind for file in files}) > 1:
        raise InputError(f"{where} has both images and videos. Keep one kind.")
    return tuple(files)


def media_paths(file: MediaFile) -> list[str]:
    """Return the path of an image or a video, or the paths of its frames. Embedded bytes have none."""
    sources = file.source if isinstance(file.source, tuple) else (file.source,)
    return [source for source in sources if isinstance(source, str)]


def _entries_in_fields(fields: dict[str, Any], kind: str) -> list[Any]:
    """Return one entry for each image or video in the first field of this kind that is not empty."""
    for key in KEYS_BY_KIND[kind]:
        value = fields.get(key)
        if value in (None, "", []):
            continue
        if not isinstance(value, list):
            return [value]
        if kind == "video" and all(_is_image_path(item) for item in value):
            return [value]  # these are the frames of one video
        return value
    return []


def _entries_in_messages(problem: str | Messages, kind: str) -> list[Any]:
    if isinstance(problem, str):
        return []
    entries = []
    for message in problem:
        content = message.get("content")
        if isinstance(content, list):
            entries += [part for part in content if part.get("type") == kind]
    return entries


def _is_image_path(value: Any) -> bool:
    return isinstance(value, str) and _IMAGE_SUFFIX.search(value) is not None


def _parse_entry(where: str, kind: str, entry: Any, root: Path) -> MediaFile:
    limits = _parse_limits(where, kind, entry)
    value = _unwrap(entry)
    if kind == "video" and isinstance(value, list) and value:
        frames = tuple(_parse_source(where, _unwrap(frame), root) for frame in value)
        return MediaFile(kind, frames, limits)
    return MediaFile(kind, _parse_source(where, value, root), limits)


def _parse_limits(where: str, kind: str, entry: Any) -> dict[str, float]:
    if not isinstance(entry, dict):
        return {}
    limits = {key: entry[key] for key in LIMIT_KEYS if entry.get(key) is not None}
    for key, limit in limits.items():
        if not isinstance(limit, int | float) or not 0 < limit < MAX_LIMIT_VALUE:
            raise InputError(f"{where}: the {kind}'s {key} is {brief(limit)}. Use a positive number.")
    return limits


def _unwrap(entry: Any) -> Any:
    """Return the path, the bytes or the frames that an object holds. Any other entry is returned as it is."""
    if isinstance(entry, dict):
        for key in SOURCE_KEYS:
            if entry.get(key):
                return entry[key]
    return entry


def _parse_source(where: str, value: Any, root: Path) -> str | bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value:
        raise InputError(f"{where}: {brief(value)} is not media. Give a path, bytes, or an object with a path.")
    if _URL_SCHEME.match(value):
        raise InputError(f"{where}: {brief(value)} is a URL. Download it, and give its local path.")
    return str((root / value).absolute())
