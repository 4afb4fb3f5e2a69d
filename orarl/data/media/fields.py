"""Find a record's images or videos, in any of the ways that files name them."""

import re
from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.types import MediaFile, Messages

KEYS = {"image": ("images", "image", "image_path"), "video": ("videos", "video", "video_path")}
ALL_KEYS = frozenset(key for keys in KEYS.values() for key in keys)
SOURCE_KEYS = ("bytes", "path", "video", "image", "video_path", "image_path", "file_name")
LIMIT_KEYS = ("fps", "video_fps", "min_pixels", "max_pixels", "total_pixels", "max_frames")
_PICTURE = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)$", re.I)


def media_files(where: str, fields: dict[str, Any], problem: str | Messages, root: Path) -> tuple[MediaFile, ...]:
    """Relative paths start at `root`. Nothing is opened here."""
    if isinstance(problem, str) and ALL_KEYS.isdisjoint(fields):
        return ()
    messages = [] if isinstance(problem, str) else problem
    parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
    found = []
    for kind, keys in KEYS.items():
        value = next((fields[key] for key in keys if fields.get(key) not in (None, "", [])), None)
        if value is None:
            value = [part for part in parts if part.get("type") == kind]
        frames = kind == "video" and isinstance(value, list) and value and all(map(_is_picture, value))
        entries = value if isinstance(value, list) and not frames else [value]
        found += [_entry(where, kind, entry, root) for entry in entries]
    if len({file.kind for file in found}) > 1:
        raise InputError(f"{where} has both images and videos. Keep one kind.")
    return tuple(found)


def _is_picture(value: Any) -> bool:
    return isinstance(value, str) and _PICTURE.search(value) is not None


def _entry(where: str, kind: str, entry: Any, root: Path) -> MediaFile:
    limits = {key: entry[key] for key in LIMIT_KEYS if entry.get(key) is not None} if isinstance(entry, dict) else {}
    for key, limit in limits.items():
        if not isinstance(limit, int | float) or not 0 < limit < 1e15:
            raise InputError(f"{where}: the {kind}'s {key} is {brief(limit)}. Use a positive number.")
    value = _unwrap(entry)
    if kind == "video" and isinstance(value, list) and value:
        return MediaFile(kind, tuple(_source(where, _unwrap(frame), root) for frame in value), limits)
    return MediaFile(kind, _source(where, value, root), limits)


def _unwrap(entry: Any) -> Any:
    return next((entry[key] for key in SOURCE_KEYS if entry.get(key)), entry) if isinstance(entry, dict) else entry


def _source(where: str, value: Any, root: Path) -> str | bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value:
        raise InputError(f"{where}: {brief(value)} is not media. Give a path, bytes, or an object with a path.")
    if re.match(r"[a-z][a-z0-9+]+://|data:", value, re.I):
        raise InputError(f"{where}: {brief(value)} is a URL. Download it, and give its local path.")
    return str((root / value).absolute())
