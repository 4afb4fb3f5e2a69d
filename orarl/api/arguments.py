"""Turn the arguments of a Python call into a config, and run the call inside the user's process."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orarl import plugins
from orarl.config.schema import Config
from orarl.data.readers.memory import in_memory
from orarl.errors import InputError
from orarl.runtime.global_state import preserve_global_state, preserve_random_state
from orarl.trainer.run.settings import config_from


@contextmanager
def inside_users_process() -> Iterator[None]:
    """Set the process up as a command does its own, and leave it as it was. The user's code is loaded anew."""
    with preserve_global_state(), preserve_random_state():
        plugins.forget_user_code()
        yield


def make_config(arguments: Mapping[str, Any], settings: Mapping[str, Any] | None, train: bool) -> Config:
    """Return the config of these `arguments`, by config key, and further `settings`. None is no argument."""
    given = {key: value for key, value in arguments.items() if value is not None}
    settings = settings or {}
    for key in given:
        if key in settings:
            raise InputError(f"{key} is given both as an argument and in settings. Remove one.")
    return config_from({**settings, **given}, train)


def as_files(records: Any, name: str) -> Any:
    """Return what `data.train_files` would hold: paths as they are, or a name that stands for records in memory."""
    if records is None:
        return None
    is_list = isinstance(records, list | tuple) and len(records) > 0
    paths = records if is_list else [records]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return records
    return in_memory(records, name)


def with_source_name(files: Any, source: str | None) -> Any:
    """Give each of the files the name of a source of the model's run, so that they get its settings."""
    if source is None:
        return files
    paths = files if isinstance(files, list | tuple) else [files]
    return [{"path": path, "name": source} for path in paths]
