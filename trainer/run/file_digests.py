"""Cache the digests of the images and videos that records name, as those can be terabytes."""

import logging
import os
import sqlite3
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tqdm import tqdm

from orarl.runtime.cache import cache_folder, private_folder
from orarl.runtime.digests import file_digest

logger = logging.getLogger(__name__)
MIN_CACHED_BYTES = 2**26  # less is hashed sooner than it is looked up


def cached_file_digests(paths: Collection[str]) -> dict[str, str]:
    """Return the digest of each of these files that exists. A file is read again once anything has written to it."""
    cache_keys = {path: _cache_key(path) for path in paths if os.path.isfile(path)}
    if sum(map(os.path.getsize, cache_keys)) < MIN_CACHED_BYTES:
        return {path: file_digest(path) for path in cache_keys}
    with _open_cache() as cache, ThreadPoolExecutor() as threads:
        digests = {path: cache.get(key) for path, key in cache_keys.items()}
        missing = [path for path, digest in digests.items() if digest is None]
        progress = tqdm(missing, "Hashing the records' files", unit="file", delay=2, leave=False, disable=None)
        for path, digest in zip(progress, threads.map(file_digest, missing), strict=True):
            digests[path] = digest
            cache[cache_keys[path]] = digest
    return digests


def _cache_key(path: str) -> str:
    """Identify this version of a file. A program can set its time of modification, but not its time of change."""
    status = os.stat(path)
    return ascii((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _open_cache() -> AbstractContextManager[Any]:
    import diskcache  # training on text runs without it

    try:
        folder = private_folder(cache_folder() / f"digests-1-{os.getuid()}")
        return diskcache.Cache(folder, disk=diskcache.JSONDisk)
    except (OSError, sqlite3.Error) as error:
        logger.warning("Cannot use %s (%s), so each start reads all media again.", cache_folder(), error)
        return nullcontext({})
