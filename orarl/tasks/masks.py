"""A row's true mask, from COCO run-length encoding."""

from typing import Any

import numpy as np

from orarl.tasks.parsing import lenient, number

MAX_PIXELS = 10**8


def stored_mask(row: dict[str, Any]) -> Any:
    payload = lenient(row.get("task_payload"))
    inner = payload.get("segmentation_output") if isinstance(payload, dict) else None
    return lenient(row.get("segmentation_output") or inner or None)


def mask_at(row: dict[str, Any], time: float | None) -> np.ndarray | None:  # [h, w] bool
    """An image's mask, or with `time`, that of a video's nearest frame. None if it cannot be read."""
    stored = stored_mask(row)
    if not isinstance(stored, dict):
        return None
    keys = ("segmentation_rle", "rle", "masks", *(["mask"] if time is None else []))
    inner = next((stored[key] for key in keys if stored.get(key)), stored)
    if time is None:
        return _decode(inner[0] if isinstance(inner, list) else inner)
    if not isinstance(inner, dict) or "counts" in inner or inner is stored:
        return None
    listed = stored["frames"] if isinstance(stored.get("frames"), list) else []
    frames = [str(key) for key in listed if str(key) in inner] or list(inner)
    return _decode(inner[_frame_at(frames, time, [row, stored])])


def _frame_at(frames: list[str], time: float, holders: list[dict[str, Any]]) -> str:
    places = [*holders, *(lenient(h.get(key)) for h in holders for key in ("metadata", "video_metadata"))]

    def setting(*names: str) -> float | None:
        values = (number(place.get(name)) for place in places if isinstance(place, dict) for name in names)
        return next((value for value in values if value and value > 0), None)

    fps, duration = setting("fps"), setting("video_second", "duration")
    numeric = all(number(key) is not None for key in frames)
    if numeric and (fps or not duration):
        return min(frames, key=lambda key: abs(float(key) - time * (fps or 1)))
    position = time * fps if fps else time / duration * (len(frames) - 1) if duration else 0
    return frames[min(max(round(position), 0), len(frames) - 1)]


def _decode(rle: Any) -> np.ndarray | None:
    from pycocotools import mask as coco

    try:
        (height, width), counts = rle["size"], rle["counts"]
        if not 0 < height * width <= MAX_PIXELS or (isinstance(counts, list) and sum(counts) != height * width):
            return None
        return coco.decode(coco.frPyObjects(rle, height, width) if isinstance(counts, list) else rle).astype(bool)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
