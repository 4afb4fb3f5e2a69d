"""Read the headers of images and videos, and decode only the frames that are wanted. Both come out upright."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from orarl import versions
from orarl.data import limits
from orarl.data.media.images import is_sideways, to_upright_rgb
from orarl.errors import InputError
from orarl.types import Media

MIN_SEEK_GAP_S = 10.0  # a nearer frame is reached sooner by decoding onward
FIRST_REWIND_S = 4.0  # how much earlier a seek is tried again, if it lands past its target
REWIND_GROWTH = 3
TIME_TOLERANCE_S = 1e-4
MAX_MISSING_TAIL_S = 1.0  # a video whose frames end earlier than this before a wanted one is cut short


class MediaError(ValueError):
    """An image or a video cannot be read. The message names the file."""


class VideoIndex(NamedTuple):
    """What a video's packets say about it."""

    size: tuple[int, int]  # height and width, upright
    times: np.ndarray  # each frame's presentation time in seconds, ascending from 0
    duration: float  # in seconds


class _Orientation(NamedTuple):
    """The steps that turn a stored frame upright, in the order in which they are applied."""

    transpose: bool = False
    flip_left_right: bool = False
    flip_top_bottom: bool = False


def image_size(source: str | bytes) -> tuple[int, int]:
    """Return the upright height and width of an image, from its header."""
    with _open_image(source) as image:
        width, height = image.size
        return (width, height) if is_sideways(image) else (height, width)


def video_index(source: str | bytes) -> VideoIndex:
    """Return a video's size, frame times and duration. Every packet is read, but only one frame is decoded."""
    with _open_video(source) as (container, stream):
        first_frame = None
        packet_times = []
        last_frame_s = 0.0
        for packet in container.demux(stream):
            if first_frame is None:
                first_frame = next(iter(packet.decode()), None)
            timestamp = _timestamp(packet)
            if not packet.size or packet.is_discard or timestamp is None:
                continue
            packet_times.append(float(timestamp * stream.time_base))
            last_frame_s = float((packet.duration or 0) * stream.time_base)
            # The header has been checked, but it may state no length, or a wrong one.
            limits.check_clip_length(packet_times[-1] - packet_times[0], len(packet_times))
        if first_frame is None or not packet_times:
            raise ValueError("it has no frames with times")

        times = np.unique(packet_times) - min(packet_times)
        if not last_frame_s:
            last_frame_s = 1 / float(stream.average_rate or 1)
        if _orientation(first_frame).transpose:
            size = (first_frame.width, first_frame.height)
        else:
            size = (first_frame.height, first_frame.width)
        return VideoIndex(size, times, duration=float(times[-1]) + last_frame_s)


def decode(media: Media) -> np.ndarray:  # [frames, height, width, 3] uint8
    """Return the planned frames as RGB, at the planned size. An image is one frame."""
    from PIL import Image

    # These are lazy, so that only one frame at a time is held at its full size.
    images: Iterable[Any]
    if isinstance(media.source, tuple):
        images = map(_decode_image, media.source)
    elif media.kind == "image":
        images = [_decode_image(media.source)]
    else:
        images = _decode_frames(media.source, media.times)

    height, width = media.size
    resized = [np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)) for image in images]
    return np.stack(resized)


@contextmanager
def _open_file(source: str | bytes) -> Iterator[Any]:
    """Open a path or embedded bytes, and turn any error inside the block into a `MediaError` that names it."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield file
    except ImportError:
        raise
    except Exception as error:  # Pillow and FFmpeg raise many kinds
        name = "the embedded bytes" if isinstance(source, bytes) else source
        reason = getattr(error, "strerror", None) or error
        raise MediaError(f"cannot read {name}: {reason}") from error


@contextmanager
def _open_image(source: str | bytes) -> Iterator[Any]:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # we check a limit of our own, since Pillow's is under what some phones take
    with _open_file(source) as file, Image.open(file) as image:
        limits.check_pixels(image.width, image.height)
        yield image


@contextmanager
def _open_video(source: str | bytes) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its first video stream."""
    try:
        import av
    except ImportError as error:
        raise InputError('A video file needs the video extra. In the checkout: pip install ".[video]"') from error

    # FFmpeg gets a file object and no protocols, so that a playlist cannot make it open anything else.
    with (
        _open_file(source) as file,
        av.open(file, options={"protocol_whitelist": "none"}, **versions.video_open_options()) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height)
        limits.check_clip_length((container.duration or 0) / av.time_base, stream.frames)
        yield container, stream


def _decode_image(source: str | bytes) -> Any:
    with _open_image(source) as image:
        return to_upright_rgb(image)


def _decode_frames(source: str | bytes, times: Sequence[float]) -> Iterator[Any]:
    """Yield the first frame at or after each of the ascending times, as an upright image.

    In a file whose timestamps are out of order, that may be a neighbour of the planned frame.
    """
    with _open_video(source) as (container, stream):
        frames = container.decode(stream)
        frame = next(frames)
        first_timestamp = _timestamp(frame) or 0
        frame_s = 0.0
        for wanted_s in times:
            if wanted_s - frame_s > MIN_SEEK_GAP_S:
                frames = _seek_before(container, stream, first_timestamp, wanted_s)
                frame_s = -1.0  # no frame has been decoded since the seek
            while frame_s < wanted_s - TIME_TOLERANCE_S:
                next_frame = next(frames, None)
                if next_frame is None:
                    break
                frame = next_frame
                frame_s = _seconds_since(first_timestamp, frame, stream)
            if frame_s < wanted_s - MAX_MISSING_TAIL_S:
                raise ValueError(f"it ends at {max(frame_s, 0):.1f} s, before the frame at {wanted_s:.1f} s")
            yield _upright_image(frame)


def _seek_before(container: Any, stream: Any, first_timestamp: int, wanted_s: float) -> Iterator[Any]:
    """Return the frames from a keyframe at or before `wanted_s` onward.

    In a container with no index, such as MPEG-TS, a seek can land past its target. It is then tried again from 4, 12,
    36 and so on seconds earlier, and at last from the start of the file.
    """
    rewind_s = 0.0
    while True:
        is_from_start = rewind_s >= wanted_s
        target = 0 if is_from_start else first_timestamp + int((wanted_s - rewind_s) / stream.time_base)
        container.seek(target, stream=stream)
        frames = container.decode(stream)
        first_frame = next(frames, None)
        if first_frame is not None:
            landed_s = _seconds_since(first_timestamp, first_frame, stream)
            if is_from_start or landed_s <= wanted_s + TIME_TOLERANCE_S:
                return chain([first_frame], frames)
        if is_from_start:
            return frames
        rewind_s = max(FIRST_REWIND_S, REWIND_GROWTH * rewind_s)


def _timestamp(packet_or_frame: Any) -> int | None:
    """Return the presentation timestamp, or else the decoding timestamp, in units of the stream's time base."""
    return packet_or_frame.dts if packet_or_frame.pts is None else packet_or_frame.pts


def _seconds_since(first_timestamp: int, frame: Any, stream: Any) -> float:
    timestamp = _timestamp(frame) or 0
    return float((timestamp - first_timestamp) * stream.time_base)


def _orientation(frame: Any) -> _Orientation:
    """Read a frame's display matrix, to the nearest quarter turn.

    The matrix opens with `a, b, _, c, d`, and shows the point (x, y) at (ax + cy, bx + dy). So the axes are swapped
    where `b` outweighs `a`, and a negative factor mirrors the axis that it gives.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(a) >= abs(b):
        return _Orientation(transpose=a == 0, flip_left_right=a < 0, flip_top_bottom=d < 0)
    return _Orientation(transpose=True, flip_left_right=c < 0, flip_top_bottom=b < 0)


def _upright_image(frame: Any) -> Any:
    from PIL import Image

    orientation = _orientation(frame)
    image = frame.to_image()
    if orientation.transpose:
        image = image.transpose(Image.Transpose.TRANSPOSE)
    if orientation.flip_left_right:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if orientation.flip_top_bottom:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image
