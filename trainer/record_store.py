"""Keep a large training set once it has been read and checked, so that a later start need not do that again."""

import dataclasses
import logging
import os
import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orarl.data.media.plan import cache_folder
from orarl.runtime import atomic
from orarl.runtime.process import collector_paused
from orarl.trainer.dataset.examples import CHUNK_SIZE as CHUNK
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.run.fingerprint import digest, files_digest
from orarl.trainer.run.provenance import packages
from orarl.types import Example, Oracle, Prompt, Record

logger = logging.getLogger(__name__)
LEAST_BYTES = 2**23  # of data; less is read in seconds
KEPT = 3


class Prepared(NamedTuple):
    """A training set, with what else its reading gave."""

    training: TrainingSet
    fields: dict[str, Any]  # `data.fields`, with what the records decided
    waived: list[str]  # what a new run would have been refused for


def worth_keeping(names: Iterable[str]) -> bool:
    """Only of files can it be told that they are the same."""
    listed = list(names)
    return all(map(os.path.isfile, listed)) and sum(map(os.path.getsize, listed)) >= LEAST_BYTES


def key_of(files: Iterable[Path], settings: Any) -> str:
    """Hash the content of these files and of our own code, these settings, and the versions of all packages."""
    root = Path(atomic.__file__).parents[1]
    ours = sorted(file for part in ("", "trainer", "workers") for file in (root / part).rglob("*.py"))
    return digest([ascii(settings), packages(), files_digest([*files, *ours])])


def _path(key: str) -> Path:
    return cache_folder() / "records" / f"orarl-{key}.pickle"


@collector_paused()
def load(key: str) -> Prepared | None:
    """A file that another user wrote is not opened, as a pickle can run code."""
    with suppress(OSError, EOFError, pickle.UnpicklingError), _path(key).open("rb") as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            os.utime(file.name)
            prepared = pickle.load(file)
            training = prepared.training
            while chunk := pickle.load(file):
                training.written += [written for written, _ in chunk]
                training.examples += [kept for _, kept in chunk if kept]
            return prepared
    return None


@collector_paused()
def store(key: str, prepared: Prepared) -> None:
    """Not a set that also depends on media, tools or a database, which may change."""
    if any(e.prompt.media or e.prompt.is_multi_turn or e.record.task == "sql" for e in prepared.training.written):
        return
    try:
        _path(key).parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic.new_file(_path(key), f".{os.getpid()}") as partial:
            partial.touch(0o600)
            with partial.open("wb") as file:
                for part in _parts(prepared):
                    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(part)
        for old in sorted(_path(key).parent.glob("orarl-*.pickle*"), key=os.path.getmtime)[:-KEPT]:
            old.unlink()
    except (OSError, pickle.PicklingError) as error:
        logger.warning("Cannot keep the records in %s (%s), so each start reads them again.", cache_folder(), error)


def _parts(prepared: Prepared) -> Iterator[Any]:
    """All but the examples; then chunks of those, each as written and as kept; then an empty one.

    A pickler holds on to all that it has seen, which for a whole set would double the memory.
    """
    training = prepared.training
    yield prepared._replace(training=dataclasses.replace(training, examples=[], written=[]))
    kept = deque(training.examples)
    for start in range(0, len(training.written), CHUNK):
        chunk = training.written[start : start + CHUNK]
        yield [(own, kept.popleft() if kept and kept[0].record is own.record else None) for own in chunk]
    yield []


def _by_arguments(kind: type) -> Any:
    values = attrgetter(*(field.name for field in dataclasses.fields(kind)))
    return lambda own: (kind, values(own))


class _Pickler(pickle.Pickler):
    """Several times faster to load than the default forms of frozen dataclasses and small arrays."""

    dispatch_table = {kind: _by_arguments(kind) for kind in (Example, Oracle, Prompt, Record)} | {
        np.ndarray: lambda own: (
            (np.ndarray, (own.shape, own.dtype, bytearray(own.tobytes()))) if own.dtype != object else own.__reduce__()
        )
    }
