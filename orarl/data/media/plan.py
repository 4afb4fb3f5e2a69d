"""Decide which frames of an image or a video the model sees, and at what size, without decoding them."""

import logging
import math
import os
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from orarl.data.media.frames import MediaError, VideoIndex, image_size, video_index
from orarl.data.settings import MediaLimits
from orarl.errors import InputError
from orarl.runtime import cache
from orarl.types import Media, MediaFile, Record

logger = logging.getLogger(__name__)

MIN_FRAMES = 4  # are taken from a video that has so many, however short it is
PLAN_CACHE_NAME = "media-2"  # the number changes whenever a file would get another plan

# A file on disk is known by a text that also serves as its key in the cache, and any other media by its `id`.
_PlanKey = str | int


def fit_size(size: tuple[int, int], factor: int, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Return sides that are multiples of `factor`, in about the same proportion, with an area within the limits."""
    height, width = (max(1, round(side / factor)) * factor for side in size)
    if min_pixels <= height * width <= max_pixels:
        return height, width

    # The sides are rounded towards the allowed range.
    is_too_large = height * width > max_pixels
    target_pixels = max_pixels if is_too_large else min_pixels
    to_integer = math.floor if is_too_large else math.ceil
    scale = math.sqrt(target_pixels / (size[0] * size[1]))
    height, width = (max(1, to_integer(side * scale / factor)) * factor for side in size)
    return height, width


def choose_frames(times: np.ndarray, duration: float, fps: float, max_frames: int) -> list[int]:
    """Return the indices of the frames that are nearest to evenly spaced times, from the first frame to the last."""
    wanted_count = max(fps * duration, MIN_FRAMES)
    count = int(min(wanted_count, max_frames, len(times)))
    count = max(1, count - count % 2)  # vision towers take frames in pairs
    wanted_times = np.linspace(0, times[-1], count)
    fractional_indices = np.interp(wanted_times, times, np.arange(len(times)))
    return np.rint(fractional_indices).astype(int).tolist()


def plan_media(file: MediaFile, limits: MediaLimits, factor: int, temporal_patch: int) -> Media:
    """Return the frames and the size at which the model sees a file. Raise `MediaError` if it cannot be read.

    Each side is a multiple of `factor`, and a video's number of frames is a multiple of `temporal_patch`. A record
    may set its own `fps`, and may lower the other limits.
    """
    if file.kind == "image":
        return _plan_image(file, limits, factor)
    return _plan_video(file, limits, factor, temporal_patch)


def _plan_image(file: MediaFile, limits: MediaLimits, factor: int) -> Media:
    assert not isinstance(file.source, tuple)
    min_pixels = _lower_limit(file, "min_pixels", limits.min_pixels)
    max_pixels = _lower_limit(file, "max_pixels", limits.image_max_pixels)
    size = fit_size(image_size(file.source), factor, min_pixels, max_pixels)
    return Media("image", file.source, size)


def _plan_video(file: MediaFile, limits: MediaLimits, factor: int, temporal_patch: int) -> Media:
    source = file.source
    fps = file.limits.get("fps", file.limits.get("video_fps", limits.fps))
    if isinstance(source, tuple):  # a list of frames, which are taken to be `1 / fps` seconds apart
        video = VideoIndex(image_size(source[0]), times=np.arange(len(source)) / fps, duration=len(source) / fps)
    else:
        video = video_index(source)

    max_frames = int(_lower_limit(file, "max_frames", limits.max_frames))
    frame_indices = choose_frames(video.times, video.duration, fps, max_frames)

    min_pixels = _lower_limit(file, "min_pixels", limits.min_pixels)
    max_pixels = _lower_limit(file, "max_pixels", limits.max_pixels)
    total_pixels = _lower_limit(file, "total_pixels", limits.total_pixels)
    pixels_per_frame = 2 * total_pixels / len(frame_indices)  # the total counts a pair of frames once
    size = fit_size(video.size, factor, min_pixels, min(max_pixels, pixels_per_frame))

    while len(frame_indices) % temporal_patch != 0:
        frame_indices.append(frame_indices[-1])
    if isinstance(source, tuple):
        source = tuple(source[index] for index in frame_indices)
        for frame in source:
            image_size(frame)  # a missing frame is reported now, and not in the middle of the run
    times = tuple(video.times[frame_indices].tolist())
    return Media("video", source, size, times=times, duration=video.duration)


def _lower_limit(file: MediaFile, name: str, run_limit: float) -> float:
    """Return the lower of the run's limit and the record's."""
    return min(run_limit, file.limits.get(name, math.inf))


class MediaPlanner:
    """Plans the media of many records in parallel. The plans of files on disk are cached across runs."""

    def __init__(self, limits: MediaLimits, factor: int, temporal_patch: int) -> None:
        self.limits = limits
        self.factor = factor
        self.temporal_patch = temporal_patch

    def __call__(self, records: Sequence[Record]) -> list[tuple[Media, ...]]:
        """Return the plans of each record's media. A file that several records name is read once."""
        keys_by_record = []
        first_uses: dict[_PlanKey, tuple[Record, MediaFile]] = {}
        for record in records:
            keys = tuple(self._plan_key(file) for file in record.media)
            keys_by_record.append(keys)
            for key, file in zip(keys, record.media, strict=True):
                first_uses.setdefault(key, (record, file))

        plans = self._load_or_make_plans(first_uses)
        return [tuple(plans[key] for key in keys) for keys in keys_by_record]

    def _load_or_make_plans(self, first_uses: dict[_PlanKey, tuple[Record, MediaFile]]) -> dict[_PlanKey, Media]:
        plans: dict[_PlanKey, Media] = {}
        cacheable_keys = [key for key in first_uses if isinstance(key, str)]
        with _open_plan_cache() if cacheable_keys else nullcontext({}) as plan_cache:
            for cache_key in cacheable_keys:
                cached = plan_cache.get(cache_key)
                if cached:
                    _, file = first_uses[cache_key]
                    size, times, duration = cached
                    plans[cache_key] = Media(file.kind, file.source, tuple(size), tuple(times), duration)

            missing_keys = [key for key in first_uses if key not in plans]
            with ThreadPoolExecutor() as threads:
                new_plans = list(threads.map(self._plan_use, [first_uses[key] for key in missing_keys]))
            for key, media in zip(missing_keys, new_plans, strict=True):
                plans[key] = media
                if isinstance(key, str):
                    plan_cache[key] = [media.size, media.times, media.duration]
        return plans

    def _plan_use(self, use: tuple[Record, MediaFile]) -> Media:
        record, file = use
        try:
            return plan_media(file, self.limits, self.factor, self.temporal_patch)
        except MediaError as error:
            raise InputError(f"{record.where}: {error}. Check the file, and data.media_root.") from error

    def _plan_key(self, file: MediaFile) -> _PlanKey:
        if not isinstance(file.source, str) or not os.path.isfile(file.source):
            return id(file)
        status = os.stat(file.source)
        settings = (self.limits, self.factor, self.temporal_patch)
        return repr((file, status.st_size, status.st_mtime_ns, settings))


def _open_plan_cache() -> AbstractContextManager[Any]:
    """Open the cache of plans on disk, or an empty one in memory if that fails."""
    import diskcache

    try:
        folder = cache.private_folder(cache.cache_folder() / f"{PLAN_CACHE_NAME}-{os.getuid()}")
        return diskcache.Cache(folder, disk=diskcache.JSONDisk)
    except (OSError, sqlite3.Error) as error:
        logger.warning("Cannot use %s (%s), so media headers are read again.", cache.cache_folder(), error)
        return nullcontext({})
