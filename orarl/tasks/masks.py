"""A record's true mask, from COCO run-length encoding."""

from typing import Any

import numpy as np

from orarl.data.limits import PIXELS
from orarl.tasks.parsing import lenient, number


def stored_mask(row: dict[str, Any]) -> Any:
    payload = lenient(row.get("task_payload"))
    inner = payload.get("segmentation_output") if isinstance(payload, dict) else None
    return lenient(row.get("segmentation_output") or inner or None)


def mask_at(row: dict[str, Any], time: float | None) -> np.ndarray | None:  # [h, w] bool
    """An image's mask, or with `time`, that of a video's nearest frame. None if it cannot be read."""
    if time is None:
        inner = _inner(row, ("mask",))
        return decode_mask(inner[0] if isinstance(inner, list) and inner else inner)
    track = mask_track(row)
    return decode_mask(track[nearest(track, time)][1]) if track else None


def nearest(track: list[tuple[float, Any]], time: float) -> int:
    return min(range(len(track)), key=lambda number: abs(track[number][0] - time))


def mask_track(row: dict[str, Any]) -> list[tuple[float, Any]]:
    """The time and RLE of each labelled frame of a video."""
    stored, inner = stored_mask(row), _inner(row)
    if not isinstance(inner, dict) or "counts" in inner or inner == stored:
        return []
    listed = stored["frames"] if isinstance(stored.get("frames"), list) else []
    frames = [str(key) for key in listed if str(key) in inner] or list(inner)
    places = [row, stored, *(lenient(h.get(key)) for h in (row, stored) for key in ("metadata", "video_metadata"))]

    def setting(*names: str) -> float | None:
        values = (number(place.get(name)) for place in places if isinstance(place, dict) for name in names)
        return next((value for value in values if value and value > 0), None)

    fps, duration = setting("fps"), setting("video_second", "duration")
    if all(number(key) is not None for key in frames) and (fps or not duration):
        return [(float(key) / (fps or 1), inner[key]) for key in frames]
    gap = 1 / fps if fps else (duration or 0) / max(1, len(frames) - 1)
    return [(position * gap, inner[key]) for position, key in enumerate(frames)]


def _inner(row: dict[str, Any], more: tuple[str, ...] = ()) -> Any:
    stored = stored_mask(row)
    if not isinstance(stored, dict):
        return None
    return next((stored[key] for key in ("segmentation_rle", "rle", "masks", *more) if stored.get(key)), stored)


def decode_mask(rle: Any) -> np.ndarray | None:
    from pycocotools import mask as coco

    try:
        (height, width), counts = rle["size"], rle["counts"]
        if not 0 < height * width <= PIXELS or (isinstance(counts, list) and sum(counts) != height * width):
            return None
        return coco.decode(coco.frPyObjects(rle, height, width) if isinstance(counts, list) else rle).astype(bool)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
