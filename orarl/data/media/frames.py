"""Open images and videos: first their headers, then only the frames that are wanted. Both apply rotation."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from orarl import versions
from orarl.data import limits
from orarl.data.media.images import is_sideways, shown
from orarl.errors import InputError
from orarl.types import Media

SEEK_GAP_S = 10.0  # a nearer frame is reached sooner by decoding onward


class MediaError(ValueError):
    """A file cannot be read. The message names it."""


@contextmanager
def _reading(source: str | bytes) -> Iterator[Any]:
    # A file object, never a path: FFmpeg then has no protocol with which a playlist could open anything else.
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield file
    except ImportError:
        raise
    except Exception as error:  # Pillow and FFmpeg raise many kinds
        name = "the embedded bytes" if isinstance(source, bytes) else source
        raise MediaError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def _video(source: str | bytes) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError as error:
        raise InputError('A video file needs the video extra. In the checkout: pip install ".[video]"') from error

    with (
        _reading(source) as file,
        av.open(file, options={"protocol_whitelist": "none"}, **versions.video_open_options()) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height)
        _check_length((container.duration or 0) / av.time_base, stream.frames)
        yield container, stream


def _check_length(seconds: float, frames: int) -> None:
    if seconds > limits.CLIP_SECONDS or frames > limits.CLIP_FRAMES:
        raise ValueError(
            f"it is over the limit of {limits.CLIP_SECONDS // 3600} hours or {limits.CLIP_FRAMES:,} frames; cut it"
        )


@contextmanager
def _image(source: str | bytes) -> Iterator[Any]:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # ours is below; Pillow's own is under what some phones take
    with _reading(source) as file, Image.open(file) as image:
        limits.check_pixels(*image.size)
        yield image


def image_size(source: str | bytes) -> tuple[int, int]:
    """Height and width, upright."""
    with _image(source) as image:
        return image.size if is_sideways(image) else image.size[::-1]


def video_index(source: str | bytes) -> tuple[tuple[int, int], np.ndarray, float]:
    """Upright height and width, each frame's presentation time from 0, and the duration. One frame is decoded."""
    with _video(source) as (container, stream):
        first, stamps, last_length = None, [], 0.0
        for packet in container.demux(stream):
            if first is None:
                first = next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard and (stamp := _stamp(packet)) is not None:
                stamps.append(float(stamp * stream.time_base))
                last_length = float((packet.duration or 0) * stream.time_base)
                _check_length(stamps[-1] - stamps[0], len(stamps))  # a header may be silent, or wrong
        if first is None or not stamps:
            raise ValueError("it has no frames with times")
        times = np.unique(stamps) - min(stamps)
        size = (first.height, first.width) if _display(first)[0] else (first.width, first.height)
        return size, times, float(times[-1]) + (last_length or 1 / float(stream.average_rate or 1))


def _stamp(item: Any) -> int | None:
    return item.dts if item.pts is None else item.pts


def decode(media: Media) -> np.ndarray:  # [frames, height, width, 3] uint8
    from PIL import Image

    pictures: Iterator[Any]
    if isinstance(media.source, tuple):
        pictures = map(_picture, media.source)
    else:
        pictures = map(_picture, [media.source]) if media.kind == "image" else _frames(media.source, media.times)
    return np.stack([np.asarray(picture.resize(media.size[::-1], Image.Resampling.BICUBIC)) for picture in pictures])


def _picture(source: str | bytes) -> Any:
    with _image(source) as image:
        return shown(image)


def _frames(source: str | bytes, times: Sequence[float]) -> Iterator[Any]:
    """The first frame at or after each time. In files whose stamps are out of order, that may be a neighbour."""
    with _video(source) as (container, stream):
        frames = container.decode(stream)
        frame = next(frames)
        origin, now = _stamp(frame) or 0, 0.0
        for wanted in times:
            if wanted - now > SEEK_GAP_S:
                frames, now = _from_before(container, stream, origin, wanted), -1.0
            while now < wanted - 1e-4 and (following := next(frames, None)) is not None:
                frame, now = following, float(((_stamp(following) or 0) - origin) * stream.time_base)
            if now < wanted - 1:
                raise ValueError(f"it ends at {max(now, 0):.1f} s, before the frame at {wanted:.1f} s")
            yield _upright(frame)


def _from_before(container: Any, stream: Any, origin: int, wanted: float) -> Iterator[Any]:
    """The frames from a keyframe at or before that time. In a file with no index, a seek can land past it."""
    back = 0.0
    while True:
        container.seek(origin + int((wanted - back) / stream.time_base) if back < wanted else 0, stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and ((_stamp(first) or 0) - origin) * stream.time_base <= wanted + 1e-4:
            return chain([first], frames)
        if back >= wanted:
            return chain([first] if first else [], frames)
        back = max(4.0, 3 * back)


def _display(frame: Any) -> tuple[int, int, int, int]:
    """The signs in its display matrix. A point (x, y) is shown at (ax + cy, bx + dy)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    a, b, _, c, d = map(int, np.frombuffer(bytes(matrix), np.int32)[:5])
    return (np.sign(a), 0, 0, np.sign(d)) if abs(a) >= abs(b) else (0, np.sign(b), np.sign(c), 0)


def _upright(frame: Any) -> Any:
    from PIL import Image

    (a, b, c, d), picture = _display(frame), frame.to_image()
    steps = {"TRANSPOSE": not a, "FLIP_LEFT_RIGHT": a + c < 0, "FLIP_TOP_BOTTOM": b + d < 0}
    for name in filter(steps.get, steps):
        picture = picture.transpose(Image.Transpose[name])
    return picture
