"""Tools with which a model takes a closer look at its prompt's image or video."""

from dataclasses import replace
from typing import Any

import numpy as np

from orarl.data.media.frames import decode, image_size, video_index
from orarl.types import Media

FRAMES = 4


def look(media: Media, start: float, end: float) -> list[Any]:
    """See more frames of the video, between two times in seconds."""
    from PIL import Image

    if media.kind != "video" or not 0 <= start <= end or start > media.duration:
        raise ValueError(f"give a span of the video, within 0 to {media.duration:.1f} seconds")
    chosen, _ = _frames(media, np.linspace(start, min(end, media.duration), FRAMES))
    pairs = zip(chosen.times, decode(chosen), strict=True)
    return [part for time, pixels in pairs for part in (f"{time:.1f} s:", Image.fromarray(pixels))]


def zoom(media: Media, box: list[float], time: float = 0) -> Any:
    """Enlarge a box [x1, y1, x2, y2], in thousandths of the width and height. For a video, give the time in seconds."""
    from PIL import Image

    if len(box) != 4 or not (0 <= box[0] < box[2] <= 1000 and 0 <= box[1] < box[3] <= 1000):
        raise ValueError("give a box [x1, y1, x2, y2] within 0 to 1000")
    chosen, (height, width) = _frames(media, np.array([time]))
    corners = box[0] * width / 1000, box[1] * height / 1000, box[2] * width / 1000, box[3] * height / 1000
    sides = np.array([corners[2] - corners[0], corners[3] - corners[1]])
    size = (sides * min(media.size[::-1] / sides)).round().clip(min=1).astype(int)  # as large as the prompt's
    whole = Image.fromarray(decode(replace(chosen, size=(height, width)))[0])
    return whole.resize(tuple(size), Image.Resampling.BICUBIC, corners)


def _frames(media: Media, wanted: np.ndarray) -> tuple[Media, tuple[int, int]]:
    """The frames nearest to these times, and their size in the file. A list has only the prompt's frames."""
    source = media.source
    if media.kind == "image" and not isinstance(source, tuple):
        return media, image_size(source)
    size, times = (
        (image_size(source[0]), np.array(media.times)) if isinstance(source, tuple) else video_index(source)[:2]
    )
    places = sorted({int(abs(times - time).argmin()) for time in wanted})
    source = tuple(source[place] for place in places) if isinstance(source, tuple) else source
    return replace(media, source=source, times=tuple(times[places].tolist())), size
