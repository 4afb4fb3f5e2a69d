"""Temporary folders that hold a checkpoint as a model while a job uses it.

They lie in the cache and not in /tmp, so that other nodes can read them. A job holds a lock beside its folder, which
the system releases however the job ends. That tells a later command which folders it may remove.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orarl.runtime.cache import cache_folder

PREFIX = "orarl-checkpoint-"
UUID_GLOB = "[0-9a-f]" * 32


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a folder that only this user can read, and remove it when the block ends."""
    folder = cache_folder() / f"{PREFIX}{uuid.uuid4().hex}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(_lock_file(folder)):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            _remove(folder)


def remove_abandoned() -> None:
    """Remove the folders of jobs that were killed."""
    for folder in cache_folder().glob(PREFIX + UUID_GLOB):
        with suppress(Timeout, OSError), FileLock(_lock_file(folder), timeout=0):
            _remove(folder)


def _lock_file(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_file(folder).unlink(missing_ok=True)
