"""Folders in the cache that hold a checkpoint as a model while a job uses it."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orarl.data.media.plan import cache_folder

PREFIX = "orarl-checkpoint-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a folder that other nodes can read. Its lock tells a later command whether this job is still alive."""
    folder = cache_folder() / f"{PREFIX}{uuid.uuid4().hex}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        try:
            folder.mkdir(0o700)
            yield folder
        finally:
            _remove(folder)


def remove_abandoned() -> None:
    """Remove the folders of jobs that were killed."""
    for folder in cache_folder().glob(f"{PREFIX}{'[0-9a-f]' * 32}"):
        with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
