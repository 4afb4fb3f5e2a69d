"""Read a record's true masks, which are in COCO's run-length encoding (RLE).

They are in the column `segmentation_output`, or under that key in `task_payload`. An image has one RLE, such as
`{"size": [h, w], "counts": ...}`, and a video has a map from frames to RLEs. Either may be under one more key.
"""

from typing import Any

import numpy as np

from orarl.data.limits import PIXELS
from orarl.tasks.parsing import read_lenient_json, to_float

FPS_KEYS = ("fps", "video_fps")
DURATION_KEYS = ("video_second", "duration")
VIDEO_RLE_KEYS = ("segmentation_rle", "rle", "masks")
IMAGE_RLE_KEYS = (*VIDEO_RLE_KEYS, "mask")
MIN_POLYGON_COORDINATES = 6  # three points
# pycocotools walks along each edge, so a point far outside the image would cost it much time and memory.
MAX_POLYGON_EXTENT = 4  # times the image's longer side

MaskTrack = list[tuple[float, Any]]  # the time and the RLE of each labelled frame


def stored_mask(row: dict[str, Any]) -> Any:
    """Return a row's `segmentation_output`, parsed if it is JSON, or None if it has none."""
    output = row.get("segmentation_output")
    if not output:
        payload = read_lenient_json(row.get("task_payload"))
        output = payload.get("segmentation_output") if isinstance(payload, dict) else None
    return read_lenient_json(output) if output else None


def mask_at(row: dict[str, Any], time: float | None) -> np.ndarray | None:  # [h, w] bool
    """Return an image's mask, or with `time` that of a video's nearest frame. Return None if it cannot be read."""
    if time is not None:
        track = mask_track(row)
        if not track:
            return None
        _, rle = track[nearest(track, time)]
        return decode_mask(rle)

    stored = stored_mask(row)
    rle = _unwrap(stored, IMAGE_RLE_KEYS)
    if isinstance(rle, list) and rle:
        rle = rle[0]
    if isinstance(rle, dict) and not rle.get("counts"):
        # Where an RLE has only a size, the polygons beside it are the mask.
        polygons = stored.get("segmentation_polygon") or row.get("segmentation_polygon")
        return _fill_polygons(read_lenient_json(polygons), rle.get("size"))
    return decode_mask(rle)


def mask_track(row: dict[str, Any]) -> MaskTrack:
    """Return the time and the RLE of each labelled frame of a video, or nothing if the row has no such masks."""
    stored = stored_mask(row)
    rles = _unwrap(stored, VIDEO_RLE_KEYS)
    if not isinstance(rles, dict) or "counts" in rles or rles is stored:
        return []
    frames = []
    if isinstance(stored.get("frames"), list):
        frames = [str(frame) for frame in stored["frames"] if str(frame) in rles]
    if not frames:
        frames = list(rles)

    fps = _find_positive_number(FPS_KEYS, row, stored)
    duration = _find_positive_number(DURATION_KEYS, row, stored)
    are_numbered = all(to_float(frame) is not None for frame in frames)
    if are_numbered and (fps or not duration):
        # Without a frame rate or a duration, the numbers are taken for seconds.
        return [(float(frame) / (fps or 1), rles[frame]) for frame in frames]
    # Otherwise the frames are evenly spaced.
    interval = 1 / fps if fps else (duration or 0) / max(1, len(frames) - 1)
    return [(index * interval, rles[frame]) for index, frame in enumerate(frames)]


def nearest(track: MaskTrack, time: float) -> int:
    """Return the index of the labelled frame that is nearest to `time`."""
    distances = [abs(frame_time - time) for frame_time, _ in track]
    return distances.index(min(distances))


def decode_mask(rle: Any) -> np.ndarray | None:  # [h, w] bool
    """Decode a compressed or uncompressed RLE. Return None if it is malformed or too large."""
    from pycocotools import mask as coco

    try:
        height, width = rle["size"]
        num_pixels = height * width
        if not 0 < num_pixels <= PIXELS:
            return None
        counts = rle.get("counts") or [num_pixels]  # A frame in which the object cannot be seen has only a size.
        if isinstance(counts, list):
            if sum(counts) != num_pixels:
                return None
            rle = coco.frPyObjects(rle | {"counts": counts}, height, width)
        return coco.decode(rle).astype(bool)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _unwrap(stored: Any, keys: tuple[str, ...]) -> Any:
    """Return what `stored` has under the first of `keys`, or else `stored` itself."""
    if not isinstance(stored, dict):
        return None
    for key in keys:
        if stored.get(key):
            return stored[key]
    return stored


def _find_positive_number(keys: tuple[str, ...], row: dict[str, Any], stored: dict[str, Any]) -> float | None:
    """Return the first positive number under one of `keys`: in the row, beside its masks, or in their metadata."""
    mappings: list[Any] = [row, stored]
    for parent in (row, stored):
        mappings.append(read_lenient_json(parent.get("metadata")))
        mappings.append(read_lenient_json(parent.get("video_metadata")))
    for mapping in mappings:
        if not isinstance(mapping, dict):
            continue
        for key in keys:
            value = to_float(mapping.get(key))
            if value is not None and value > 0:
                return value
    return None


def _fill_polygons(polygons: Any, size: Any) -> np.ndarray | None:
    """Return the mask inside one polygon or several. Each is x and y in turn, or a list of points, in pixels."""
    from pycocotools import mask as coco

    try:
        height, width = size
        is_single_polygon = not isinstance(polygons[0], list) or len(polygons[0]) == 2
        if is_single_polygon:
            polygons = [polygons]
        max_coordinate = MAX_POLYGON_EXTENT * max(height, width)
        usable = []
        for polygon in polygons:
            coordinates = np.ravel(polygon).astype(float)
            if len(coordinates) >= MIN_POLYGON_COORDINATES and abs(coordinates).max() < max_coordinate:
                usable.append(coordinates.tolist())
        if not usable or not 0 < height * width <= PIXELS:
            return None
        return decode_mask(coco.merge(coco.frPyObjects(usable, height, width)))
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
