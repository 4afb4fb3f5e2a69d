"""Run a job inside the caller's process, and leave that process as it was found."""

import logging
import os
import random
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from orarl import plugins, tasks
from orarl.runtime.process import STOP_SIGNALS, prepare_process
from orarl.tools import functions

LOGGERS = "", "orarl", "huggingface_hub", "transformers", "math_verify"  # those that we or our libraries set up


@contextmanager
def preserve_global_state() -> Iterator[None]:
    with ExitStack() as stack:
        _restore_python(stack)
        _restore_libraries(stack)
        prepare_process()
        transformers_logging.set_verbosity_error()
        forget_user_code()
        stack.enter_context(torch.enable_grad())
        yield


def forget_user_code() -> None:
    """Make the next job load the user's code anew, as it may have been edited since the last one."""
    plugins.forget_files()
    for cached in (tasks.custom_task, functions.load_tool, functions.tools_by_name):
        cached.cache_clear()


def _restore_python(stack: ExitStack) -> None:
    stack.enter_context(patch.dict(os.environ))
    stack.enter_context(patch.object(sys, "path", list(sys.path)))
    stack.callback(random.setstate, random.getstate())
    for logger in map(logging.getLogger, LOGGERS):
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "handlers", list(logger.handlers))
        stack.callback(setattr, logger, "propagate", logger.propagate)
    for number in STOP_SIGNALS:  # Ray sets one of its own
        stack.callback(_restore_handler, number, signal.getsignal(number))


def _restore_handler(number: int, handler: Any) -> None:
    if handler is not None and signal.getsignal(number) != handler:
        signal.signal(number, handler)


def _restore_libraries(stack: ExitStack) -> None:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    stack.enter_context(torch.random.fork_rng(gpus))
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    if transformers_logging.is_progress_bar_enabled():
        stack.callback(transformers_logging.enable_progress_bar)
