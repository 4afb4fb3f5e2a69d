"""A record's true mask, from COCO run-length encoding."""

from typing import Any

import numpy as np

from orarl.data.limits import PIXELS
from orarl.tasks.parsing import lenient, number

FPS_KEYS, LENGTH_KEYS = ("fps", "video_fps"), ("video_second", "duration")


def stored_mask(row: dict[str, Any]) -> Any:
    payload = lenient(row.get("task_payload"))
    inner = payload.get("segmentation_output") if isinstance(payload, dict) else None
    return lenient(row.get("segmentation_output") or inner or None)


def mask_at(row: dict[str, Any], time: float | None) -> np.ndarray | None:  # [h, w] bool
    """An image's mask, or with `time`, that of a video's nearest frame. None if it cannot be read."""
    if time is None:
        inner = _inner(row, ("mask",))
        rle = inner[0] if isinstance(inner, list) and inner else inner
        return _from_polygons(rle, row) if isinstance(rle, dict) and not rle.get("counts") else decode_mask(rle)
    track = mask_track(row)
    return decode_mask(track[nearest(track, time)][1]) if track else None


def _from_polygons(rle: dict[str, Any], row: dict[str, Any]) -> np.ndarray | None:
    """Where an RLE has only a size, the outlines beside it are the mask: x and y in turn, in pixels."""
    from pycocotools import mask as coco

    outlines = lenient(stored_mask(row).get("segmentation_polygon") or row.get("segmentation_polygon"))
    try:
        (height, width), flat = rle["size"], not isinstance(outlines[0], list) or len(outlines[0]) == 2
        polygons = [np.ravel(outline).astype(float) for outline in ([outlines] if flat else outlines)]
        sound = [
            points.tolist() for points in polygons if len(points) >= 6 and abs(points).max() < 4 * max(height, width)
        ]
        return (
            decode_mask(coco.merge(coco.frPyObjects(sound, height, width)))
            if sound and 0 < height * width <= PIXELS
            else None
        )
    except (LookupError, TypeError, ValueError, OverflowError):
        return None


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

    fps, duration = setting(*FPS_KEYS), setting(*LENGTH_KEYS)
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
        (height, width), counts = rle["size"], rle.get("counts")
        counts = counts or [height * width]  # a frame in which the object cannot be seen has only a size
        if not 0 < height * width <= PIXELS or (isinstance(counts, list) and sum(counts) != height * width):
            return None
        return coco.decode(
            coco.frPyObjects(rle | {"counts": counts}, height, width) if isinstance(counts, list) else rle
        ).astype(bool)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
