"""Hash files whole. The digests of the files that records name are remembered, as those can be terabytes."""

import logging
import os
import sqlite3
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import xxhash
from tqdm import tqdm

from orarl.data.media.plan import cache_folder

logger = logging.getLogger(__name__)


def file_digest(path: Path | str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(2**22):
            hasher.update(block)
    return hasher.hexdigest()


def remembered_digests(paths: Collection[str]) -> dict[str, str]:
    """Return the digest of each of these files that exists. A file is read again once anything has written to it."""
    keys = {path: _version(path) for path in paths if os.path.isfile(path)}
    if not keys:
        return {}
    with _cache() as known, ThreadPoolExecutor() as threads:
        digests = {path: known.get(key) for path, key in keys.items()}
        missing = [path for path, digest in digests.items() if digest is None]
        bar = tqdm(missing, "Hashing the records' files", unit="file", delay=2, leave=False, disable=None)
        for path, digest in zip(bar, threads.map(file_digest, missing), strict=True):
            digests[path] = known[keys[path]] = digest
    return digests


def _version(path: str) -> str:
    """A program can set a file's time of modification, but not its time of change."""
    status = os.stat(path)
    return ascii((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _cache() -> AbstractContextManager[Any]:
    import diskcache  # training on text runs without it

    try:
        return diskcache.Cache(cache_folder() / "digests-1", disk=diskcache.JSONDisk)
    except (OSError, sqlite3.Error) as error:
        logger.warning("Cannot use %s (%s), so each start reads all media again.", cache_folder(), error)
        return nullcontext({})
