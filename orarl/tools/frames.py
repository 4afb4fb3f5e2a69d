"""Tools with which a model takes a closer look at its prompt's image or video.

The docstrings of `look` and `zoom` are part of the prompt, so a change to them changes what a model sees.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from orarl.data.media.frames import decode, image_size, video_index
from orarl.types import Media

FRAMES_PER_LOOK = 4
BOX_SCALE = 1000  # A box is given in thousandths of the width and height.


def look(media: Media, start: float, end: float) -> list[Any]:
    """See more frames of the video, between two times in seconds."""
    from PIL import Image

    if media.kind != "video" or not 0 <= start <= end or start > media.duration:
        raise ValueError(f"give a span of the video, within 0 to {media.duration:.1f} seconds")
    times = np.linspace(start, min(end, media.duration), FRAMES_PER_LOOK)
    frames, _ = _nearest_frames(media, times)
    parts: list[Any] = []
    for time, pixels in zip(frames.times, decode(frames), strict=True):
        parts.append(f"{time:.1f} s:")
        parts.append(Image.fromarray(pixels))
    return parts


def zoom(media: Media, box: list[float], time: float = 0) -> Any:
    """Enlarge a box [x1, y1, x2, y2], in thousandths of the width and height. For a video, give the time in seconds."""
    from PIL import Image

    if len(box) != 4 or not (0 <= box[0] < box[2] <= BOX_SCALE and 0 <= box[1] < box[3] <= BOX_SCALE):
        raise ValueError(f"give a box [x1, y1, x2, y2] within 0 to {BOX_SCALE}")
    frame, (height, width) = _nearest_frames(media, np.array([time]))
    left = box[0] * width / BOX_SCALE
    top = box[1] * height / BOX_SCALE
    right = box[2] * width / BOX_SCALE
    bottom = box[3] * height / BOX_SCALE

    # The crop keeps its aspect ratio, and is as large as fits in the prompt's frames.
    crop_size = np.array([right - left, bottom - top])
    scale = min(media.size[::-1] / crop_size)
    output_size = (crop_size * scale).round().clip(min=1).astype(int)
    full_frame = Image.fromarray(decode(replace(frame, size=(height, width)))[0])
    return full_frame.resize(tuple(output_size), Image.Resampling.BICUBIC, (left, top, right, bottom))


def _nearest_frames(media: Media, wanted_times: np.ndarray) -> tuple[Media, tuple[int, int]]:
    """Return the frames that are nearest to these times, and their height and width in the file."""
    source = media.source
    if isinstance(source, tuple):  # Of a video that is a list of images, only the prompt's frames are known.
        size = image_size(source[0])
        times = np.array(media.times)
    elif media.kind == "image":
        return media, image_size(source)
    else:
        size, times = video_index(source)[:2]
    indices = sorted({int(abs(times - time).argmin()) for time in wanted_times})
    if isinstance(source, tuple):
        source = tuple(source[index] for index in indices)
    return replace(media, source=source, times=tuple(times[indices].tolist())), size
