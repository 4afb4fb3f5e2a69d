"""Keep a large training set once it has been read and checked, so that a later start need not do that again.

Only what follows from hashed bytes is kept. The user's code may read anything, so nothing that it returns ever is.
"""

import dataclasses
import datetime
import logging
import os
import pickle
import sqlite3
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

import orarl
from orarl import plugins
from orarl.algorithm.settings import AlgorithmConfig
from orarl.config.schema import Config
from orarl.data.sources import expand
from orarl.models.hub import locate
from orarl.runtime.cache import cache_folder, private_folder
from orarl.runtime.digests import digest, files_digest, text_digest
from orarl.runtime.heap import collector_paused
from orarl.trainer.dataset.training_set import UNSCORED, TrainingSet
from orarl.types import Example, Oracle, Prompt, Record

logger = logging.getLogger(__name__)

MIN_DATA_BYTES = 8 * 2**20  # Less data than this is read in seconds.
MAX_CACHED_SETS = 3
EXAMPLES_PER_PICKLE = 1024
# Where these settings are unset, the records decide them.
DERIVED_SETTINGS = ("data.fields", "rollout.max_new_tokens")
# The settings that start with one of these are part of a set's key.
KEY_PREFIXES = ("data.", "sampler.", "reward.function", "reward.weights", "rollout.max_new_tokens")


class CachedSet(NamedTuple):
    """A training set, with what else its reading gave."""

    training: TrainingSet
    fields: dict[str, Any]  # `data.fields`, with what the records decided
    waived: list[str]  # what a new run would have been refused for


class RecordCache:
    """The cache of training sets, as one job sees it. It does nothing for a set that is small or that may change.

    `method` is the algorithm as the records see it, `model_folder` holds the model in place of `model.path`, and
    `began_earlier` says that an earlier release began the run. `templates` are the paths of the prompt templates. The
    two functions list a model's tokenizer files and the installed packages, and are called only for a large set.
    """

    def __init__(
        self,
        config: Config,
        *,
        method: AlgorithmConfig,
        model_folder: str | None,
        began_earlier: bool,
        templates: Iterable[str],
        tokenizer_files: Callable[[Path], list[Path]],
        packages: Callable[[], dict[str, str]],
    ) -> None:
        self.config = config
        user_scores_oracles = method.oracle and set(config.rewards()) != {"task"}
        # If set, a set is stored after `ExampleBuilder.finish`. Otherwise it is stored before, and each start finishes.
        self.keeps_checks = not user_scores_oracles and not began_earlier

        self._inputs_digest: str | None = None  # None means that the set is not cached.
        data_files = _cacheable_files(config)
        if not data_files:
            return
        model = config.model
        folder = Path(model_folder or locate(model.path, weights=not config.trainer.dry_run, revision=model.revision))
        model_files = [folder / "config.json", *tokenizer_files(folder)]
        files = [*map(Path, data_files), *map(Path, templates), *model_files, *_source_files()]
        # This is taken before the records are read, so that a file that changes meanwhile gets no stale entry.
        inputs = {
            "contents": files_digest(files),
            "names": data_files,
            "date": config.data.date or _date_in_template(model_files),
            "packages": packages(),
            "method": ascii(dataclasses.astuple(method)),
            "family": model.family,
            "supervised_steps": bool(config.trainer.sft_steps),
            "seed": config.trainer.seed if config.sampler.length else None,
            "began_earlier": began_earlier,
        }
        self._inputs_digest = digest(inputs)

    def load(self, pinned_defaults: Mapping[str, Sequence[Any]]) -> CachedSet | None:
        """Return the cached set for this job, or None.

        A run stores its set under the settings that it was asked for, and resumes with the values that it derived from
        the records. `pinned_defaults` maps each such key to both values, so that the first resume finds the set too.
        """
        if self._inputs_digest is None:
            return None
        settings = self.config.settings()
        cached = load_set(self._key(settings))
        if cached:
            return cached

        asked_settings = {}
        for key in DERIVED_SETTINGS:
            if key in pinned_defaults:
                asked, used = pinned_defaults[key]
                if used == settings[key]:
                    asked_settings[key] = asked
        if not asked_settings:
            return None
        cached = load_set(self._key(settings | asked_settings))
        if cached is None or cached.fields != settings["data.fields"]:
            return None
        if self.keeps_checks and cached.training.max_new_tokens != settings["rollout.max_new_tokens"]:
            return None
        return cached

    def store(self, result: CachedSet) -> None:
        """Keep a set for later starts, unless building it again could give another result."""
        if self._inputs_digest is None:
            return
        if UNSCORED in result.training.without_oracle:
            return  # A reward that failed, as by running out of time, may succeed at the next start.
        if any(_depends_on_other_files(example) for example in result.training.written):
            return
        store_set(self._key(self.config.settings()), result)

    def _key(self, settings: Mapping[str, Any]) -> str:
        deciding = {key: value for key, value in settings.items() if key.startswith(KEY_PREFIXES)}
        del deciding["data.date"]  # The inputs' digest has the date, whether it was set or is today's.
        del deciding["data.prompts_per_step"]  # It is chosen from the set.
        return text_digest(ascii([self._inputs_digest, deciding]), length=32)


def _cacheable_files(config: Config) -> list[str]:
    """Return the data files if they are large and, with the settings, decide the whole set. Otherwise return none."""
    data = config.data
    if not data.train_files:
        return []
    if data.release or config.tools.functions or config.env.name or config.model.trust_remote_code:
        return []
    source_tasks = [source.task for source in data.source_settings("train", "val")]
    if any(name and plugins.is_import_path(name) for name in (data.task, config.model.family, *source_tasks)):
        return []

    files: list[str] = []
    for split in ("train", "val"):
        for path in data.paths(split):
            files += expand(path, f"data.{split}_files")
    if not all(os.path.isfile(file) for file in files):
        return []
    if sum(os.path.getsize(file) for file in files) < MIN_DATA_BYTES:
        return []
    return files


def _source_files() -> list[Path]:
    """List our own code. In a checkout two packages are links, which `rglob` follows only if it starts in them."""
    root = Path(orarl.__file__).parent
    files: set[Path] = set()
    for folder in (root, root / "trainer", root / "workers"):
        files.update(folder.rglob("*.py"))
    return sorted(files)


def _date_in_template(model_files: Sequence[Path]) -> str | None:
    """Return today's date if the model's chat template writes it into prompts."""
    if any(path.is_file() and b"strftime_now" in path.read_bytes() for path in model_files):
        return datetime.date.today().isoformat()
    return None


def _depends_on_other_files(example: Example) -> bool:
    """Return whether an example also follows from media, tools or a database, none of which is hashed."""
    return bool(example.prompt.media) or example.prompt.is_multi_turn or example.record.task == "sql"


def sets_folder() -> Path:
    """Return the folder of this user's cached sets. Several users may share one `ORARL_CACHE`."""
    return cache_folder() / f"training-sets-{os.getuid()}"


@collector_paused()
def load_set(key: str) -> CachedSet | None:
    """Return the set that is stored under `key`, or None if it is missing, damaged or not this user's."""
    try:
        with _open_cache() as cache:
            file = cache.get(key, read=True, retry=True)
        if file is None:
            return None
        with file:
            return _read_set(file)
    except (OSError, sqlite3.Error, EOFError, pickle.UnpicklingError):
        return None


@collector_paused()
def store_set(key: str, cached: CachedSet) -> None:
    """Store a set under `key`, in place of the least recently used if the cache is full. A failure only warns."""
    try:
        # The slow pickling goes to a temporary file, which leaves nothing behind if the job is killed.
        with _open_cache() as cache, tempfile.TemporaryFile(dir=sets_folder()) as file:
            _write_set(file, cached)
            file.seek(0)
            # The size limit is 0, so `set` always evicts `cull_limit` entries. That makes it a limit on their number.
            cache.reset("cull_limit", max(0, len(cache) + 1 - MAX_CACHED_SETS))
            cache.set(key, file, read=True, retry=True)
    except (OSError, sqlite3.Error, pickle.PicklingError) as error:
        logger.warning("Cannot keep the records in %s (%s), so each start reads them again.", sets_folder(), error)


@contextmanager
def _open_cache() -> Iterator[Any]:
    """Open this user's `diskcache.Cache`, whose values are open files. Raise `OSError` if that is not safe."""
    import diskcache  # Training on a small set runs without it.

    class UserFilesDisk(diskcache.Disk):
        """Returns only files that this user owns. A pickle can run code, and diskcache itself would load anyone's."""

        def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> IO[bytes]:
            # diskcache takes an `OSError` here for a missing key.
            if mode != diskcache.core.MODE_BINARY:
                raise PermissionError("the entry is not one of ours")
            file = super().fetch(mode, filename, value, read=True)
            if os.fstat(file.fileno()).st_uid != os.getuid():
                file.close()
                raise PermissionError("the entry belongs to another user")
            return file

    folder = private_folder(sets_folder())
    with diskcache.Cache(folder, disk=UserFilesDisk, eviction_policy="least-recently-used", size_limit=0) as cache:
        yield cache


def _write_set(file: IO[bytes], cached: CachedSet) -> None:
    """Write a series of pickles: the set without its examples, then chunks of examples, and last an empty chunk.

    A pickler holds on to all that it has seen, which for a whole set would double the memory. Each item of a chunk
    pairs an example as it was written with the one that trains, or with None if it was dropped. The two thus still
    share their record and prompt when they are loaded.
    """
    training = cached.training
    header = cached._replace(training=dataclasses.replace(training, examples=[], written=[]))
    _dump(header, file)
    remaining = deque(training.examples)  # They are in the order of `written`, with gaps.
    for start in range(0, len(training.written), EXAMPLES_PER_PICKLE):
        chunk = []
        for written in training.written[start : start + EXAMPLES_PER_PICKLE]:
            trains = bool(remaining) and remaining[0].record is written.record
            chunk.append((written, remaining.popleft() if trains else None))
        _dump(chunk, file)
    _dump([], file)


def _read_set(file: IO[bytes]) -> CachedSet:
    cached: CachedSet = pickle.load(file)
    while chunk := pickle.load(file):
        cached.training.written += [written for written, _ in chunk]
        cached.training.examples += [example for _, example in chunk if example]
    return cached


def _dump(value: Any, file: IO[bytes]) -> None:
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(value)


def _make_dataclass_reducer(cls: type) -> Callable[[Any], Any]:
    """Return a function that pickles an instance of a dataclass as a call of its constructor."""
    get_values = attrgetter(*(field.name for field in dataclasses.fields(cls)))
    return lambda instance: (cls, get_values(instance))


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype == object:
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype, bytearray(array.tobytes()))


# These forms load several times faster than the default ones of frozen dataclasses and small arrays.
_REDUCERS: dict[type, Callable[[Any], Any]] = {
    Example: _make_dataclass_reducer(Example),
    Oracle: _make_dataclass_reducer(Oracle),
    Prompt: _make_dataclass_reducer(Prompt),
    Record: _make_dataclass_reducer(Record),
    np.ndarray: _reduce_array,
}
