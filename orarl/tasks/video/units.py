"""Signs that a label is in other units than ours. Each function returns what is wrong, or None."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks.parsing import to_float, to_floats
from orarl.tasks.video.boxes import COORDINATE_SCALE, read_track


def coordinates_problem(values: Sequence[float]) -> str | None:
    """Check that coordinates are thousandths of the width and height, and neither pixels nor shares."""
    if not values:
        return None
    low = min(values)
    high = max(values)
    if low < 0 or high > COORDINATE_SCALE or 0 < high <= 1:
        return (
            f"its coordinates run from {low:g} to {high:g}. Give them from 0 to 1000, as thousandths of the width and "
            "height, not as pixels or shares"
        )
    return None


def times_problem(times: Sequence[float], clip_seconds: float) -> str | None:
    """Check that times are seconds within a clip, if its length is known.

    Published labels often run a little past their clip's end. Frame numbers and milliseconds run far past it.
    """
    if not times or not clip_seconds:
        return None
    first = min(times)
    last = max(times)
    if first > clip_seconds + 1 or last > 2 * clip_seconds + 1:
        return (
            f"its times run from {first:g} to {last:g}, but its clip lasts {clip_seconds:g} s. Give them in seconds "
            "from the clip's start, not in frames or milliseconds"
        )
    return None


def track_problem(boxes: Any, clip_seconds: float) -> str | None:
    """Check that a track maps whole seconds within the clip to boxes in our coordinates."""
    if not isinstance(boxes, dict):
        return None
    for key, box in boxes.items():
        time = to_float(key)
        if time is not None and not time.is_integer():
            return f"it has a box at {brief(key)}. Give one box for each whole second"
        if box and (time is None or to_floats(box, 4) is None):
            return f'it has {brief(box)} at {brief(key)}. Give four numbers for each whole second, as in "9": [1,2,3,4]'

    track = read_track(boxes)
    coordinates: list[float] = []
    for box in track.values():
        coordinates += box
    return times_problem(list(track), clip_seconds) or coordinates_problem(coordinates)
