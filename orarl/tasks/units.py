"""Signs that a label is in other units than ours. Each function says what is wrong, or gives None."""

from collections.abc import Sequence
from typing import Any

from orarl.errors import brief
from orarl.tasks.parsing import number, numbers
from orarl.tasks.video.boxes import read_track


def of_coordinates(values: Sequence[float]) -> str | None:
    if values and (0 < max(values) <= 1 or max(values) > 1000 or min(values) < 0):
        return (
            f"its coordinates run from {min(values):g} to {max(values):g}. Give them from 0 to 1000, as thousandths of "
            "the width and height, not as pixels or shares"
        )
    return None


def of_times(times: Sequence[float], seconds: float) -> str | None:
    """Published labels often run a little past their clip's end. Frame numbers and milliseconds run far past it."""
    if times and seconds and (min(times) > seconds + 1 or max(times) > 2 * seconds + 1):
        return (
            f"its times run from {min(times):g} to {max(times):g}, but its clip lasts {seconds:g} s. Give them in "
            "seconds from the clip's start, not in frames or milliseconds"
        )
    return None


def of_track(boxes: Any, seconds: float) -> str | None:
    for key, box in boxes.items() if isinstance(boxes, dict) else ():
        if (time := number(key)) is not None and not time.is_integer():
            return f"it has a box at {brief(key)}. Give one box for each whole second"
        if box and (time is None or numbers(box, 4) is None):
            return f'it has {brief(box)} at {brief(key)}. Give four numbers for each whole second, as in "9": [1,2,3,4]'
    track = read_track(boxes)
    return of_times(list(track), seconds) or of_coordinates([value for box in track.values() for value in box])
