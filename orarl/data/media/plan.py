"""Decide, from headers alone, which frames of a file the model sees and at what size."""

import logging
import math
import os
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from orarl.data.media.frames import MediaError, image_size, video_index
from orarl.data.settings import MediaLimits
from orarl.errors import InputError
from orarl.types import Media, MediaFile, Record

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("ORARL_CACHE") or Path.home() / ".cache" / "orarl").absolute()


def fit(size: tuple[int, int], factor: int, min_pixels: float, max_pixels: float) -> tuple[int, int]:
    """Sides that are multiples of `factor`, in about the same proportion, with an area within the limits."""
    height, width = (max(1, round(side / factor)) * factor for side in size)
    if not min_pixels <= height * width <= max_pixels:
        target, whole = (max_pixels, math.floor) if height * width > max_pixels else (min_pixels, math.ceil)
        scale = math.sqrt(target / (size[0] * size[1]))
        height, width = (max(1, whole(side * scale / factor)) * factor for side in size)
    return height, width


def choose_frames(times: np.ndarray, duration: float, fps: float, max_frames: int) -> list[int]:
    """The frames nearest to evenly spaced times, from the first to the last."""
    count = max(1, int(min(max(fps * duration, 4), max_frames, len(times))) // 2 * 2)
    return np.rint(np.interp(np.linspace(0, times[-1], count), times, np.arange(len(times)))).astype(int).tolist()


def plan(file: MediaFile, limits: MediaLimits, factor: int, temporal_patch: int) -> Media:
    def lowered(name: str) -> float:
        return min(getattr(limits, name), file.limits.get(name, math.inf))

    source = file.source
    if file.kind == "image":
        assert not isinstance(source, tuple)
        most = min(limits.image_max_pixels, file.limits.get("max_pixels", math.inf))
        return Media("image", source, fit(image_size(source), factor, lowered("min_pixels"), most))
    fps = file.limits.get("fps", file.limits.get("video_fps", limits.fps))
    if isinstance(source, tuple):
        size, times, duration = image_size(source[0]), np.arange(len(source)) / fps, len(source) / fps
    else:
        size, times, duration = video_index(source)
    chosen = choose_frames(times, duration, fps, int(lowered("max_frames")))
    size = fit(
        size, factor, lowered("min_pixels"), min(lowered("max_pixels"), 2 * lowered("total_pixels") / len(chosen))
    )
    chosen += chosen[-1:] * (-len(chosen) % temporal_patch)
    if isinstance(source, tuple):
        source = tuple(source[index] for index in chosen)
        for frame in source:
            image_size(frame)
    return Media("video", source, size, tuple(times[chosen].tolist()), duration)


class MediaPlanner:
    """Plans files in parallel, and remembers the plans of files on disk across restarts."""

    def __init__(self, limits: MediaLimits, factor: int, temporal_patch: int) -> None:
        self.settings = limits, factor, temporal_patch

    def __call__(self, records: Sequence[Record]) -> list[tuple[Media, ...]]:
        keys = {id(file): self._key(file) or id(file) for record in records for file in record.media}
        # A file that several records name is read once.
        jobs = {keys[id(file)]: (record, file) for record in reversed(records) for file in record.media}
        with _plans_on_disk(any(isinstance(key, str) for key in jobs)) as known, ThreadPoolExecutor() as threads:
            saved = {key: plan for key in jobs if isinstance(key, str) and (plan := known.get(key))}
            missing = [key for key in reversed(jobs) if key not in saved]
            plans = dict(zip(missing, threads.map(lambda key: self._plan(*jobs[key]), missing), strict=True))
            for key, media in plans.items():
                if isinstance(key, str):
                    known[key] = [media.size, media.times, media.duration]
        for key, (size, times, duration) in saved.items():
            file = jobs[key][1]
            plans[key] = Media(file.kind, file.source, tuple(size), tuple(times), duration)
        return [tuple(plans[keys[id(file)]] for file in record.media) for record in records]

    def _plan(self, record: Record, file: MediaFile) -> Media:
        try:
            return plan(file, *self.settings)
        except MediaError as error:
            raise InputError(f"{record.where}: {error}. Check the file, and data.media_root.") from error

    def _key(self, file: MediaFile) -> str:
        """Empty for what is not one file on disk."""
        if not isinstance(file.source, str) or not os.path.isfile(file.source):
            return ""
        status = os.stat(file.source)
        return repr((file, status.st_size, status.st_mtime_ns, self.settings))


def _plans_on_disk(needed: bool) -> AbstractContextManager[Any]:
    if needed:
        import diskcache

        try:
            return diskcache.Cache(cache_folder() / "media-2", disk=diskcache.JSONDisk)
        except (OSError, sqlite3.Error) as error:
            logger.warning("Cannot use %s (%s), so media headers are read again.", cache_folder(), error)
    return nullcontext({})
