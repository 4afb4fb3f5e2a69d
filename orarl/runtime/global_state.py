"""Run inside the caller's process, and leave that process as it was found."""

from __future__ import annotations

import logging
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from orarl.runtime.process import prepare_process
from orarl.runtime.subprocesses import STOP_SIGNALS

LOGGERS = ("", "orarl", "huggingface_hub", "transformers", "math_verify")  # which we or our libraries configure


@contextmanager
def preserve_global_state() -> Iterator[Callable[[], None]]:
    """Prepare the process as a command does, and undo that and all other changes when the block ends.

    This covers environment variables, `sys.path`, logging, signal handlers, and torch's threads and attention kernels.

    If the user's code is to run inside the block, call the yielded function before it does. Only the changes made up
    to that call are then undone, and only where the user's code has not changed the same thing again.
    """
    before = _Snapshot.take()
    after_setup: _Snapshot | None = None

    def end_setup() -> None:
        nonlocal after_setup
        after_setup = _Snapshot.take()

    try:
        prepare_process()
        transformers_logging.set_verbosity_error()
        yield end_setup
    finally:
        _undo(before, after_setup or _Snapshot.take())


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the random generators of Python, NumPy and torch when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Setting(NamedTuple):
    """One global value, by the functions that read and write it."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def _settings() -> list[_Setting]:
    settings = [
        _Setting(torch.get_num_threads, torch.set_num_threads),
        _Setting(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
        _Setting(transformers_logging.is_progress_bar_enabled, _show_progress_bars),
    ]
    for logger in map(logging.getLogger, LOGGERS):
        settings.append(_Setting(partial(getattr, logger, "level"), logger.setLevel))
        settings.append(_Setting(partial(getattr, logger, "propagate"), partial(setattr, logger, "propagate")))
    for signum in STOP_SIGNALS:  # Ray installs a handler
        settings.append(_Setting(partial(signal.getsignal, signum), partial(_set_signal_handler, signum)))
    return settings


class _Snapshot(NamedTuple):
    """The process's global state at one moment."""

    environment: dict[str, str]
    sys_path: list[str]
    log_handlers: dict[str, list[logging.Handler]]  # by the logger's name
    values: list[Any]  # one for each of `_settings()`

    @staticmethod
    def take() -> _Snapshot:
        return _Snapshot(
            environment=dict(os.environ),
            sys_path=list(sys.path),
            log_handlers={name: list(logging.getLogger(name).handlers) for name in LOGGERS},
            values=[setting.read() for setting in _settings()],
        )


def _undo(before: _Snapshot, after: _Snapshot) -> None:
    """Revert each difference between the snapshots, unless the same thing has changed again since `after`."""
    for name in before.environment.keys() | after.environment.keys():
        if os.environ.get(name) != after.environment.get(name):
            continue
        if name in before.environment:
            os.environ[name] = before.environment[name]
        else:
            del os.environ[name]

    sys.path[:] = _undo_list(before.sys_path, after.sys_path, sys.path)
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers = _undo_list(before.log_handlers[name], after.log_handlers[name], logger.handlers)

    for setting, old, new in zip(_settings(), before.values, after.values, strict=True):
        if old != new and setting.read() == new:
            setting.write(old)


def _undo_list(before: list[Any], after: list[Any], now: list[Any]) -> list[Any]:
    """Return `before` if the list has not changed since `after`, and else `now` without the items that we added."""
    if now == after:
        return before
    return [item for item in now if item in before or item not in after]


def _show_progress_bars(enabled: bool) -> None:
    if enabled:
        transformers_logging.enable_progress_bar()
    else:
        transformers_logging.disable_progress_bar()


def _set_signal_handler(signum: int, handler: Any) -> None:
    if handler is not None:  # None stands for a handler that was installed from C, which Python cannot install again
        signal.signal(signum, handler)
