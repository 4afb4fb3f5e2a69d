"""Set-up that every process of a run does once: quiet libraries, and an allocator that keeps its memory."""

import ctypes
import gc
import logging
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from orarl.errors import printable

T = TypeVar("T")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Ctrl-C, a termination, SLURM's warning, and a terminal that closes. The controller saves and stops on each.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
HEAP_SLACK = 1.1  # giving memory back costs the next step its page faults, so it waits for this much growth
UNTIL_SAVED = "ORARL_REMOVE_WHEN_SAVED"  # names a file
_sentinels: list[subprocess.Popen] = []  # held, so that their pipes stay open


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # a terminal that has closed must not keep the run from saving
            tqdm.write(printable(record.getMessage()), file=sys.stderr)  # above the progress bar, not through it


def library_settings() -> dict[str, str]:
    """Environment variables that libraries read on import. The user's own values win."""
    quiet = {
        "TRANSFORMERS_VERBOSITY": "error",
        "VERL_LOGGING_LEVEL": "ERROR",  # on CPU it warns that it is "falling back to nvidia"
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    return {name: os.environ.get(name, value) for name, value in quiet.items()}


def prepare_process() -> None:
    os.environ.update(library_settings())
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logger = logging.getLogger("orarl")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands freed tensors back to the kernel, and every step pays to fault them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Free a finished job's model, which sits in reference cycles, and hand its memory back for the next job."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Heap:
    """Small lasting objects split the kept memory, and large tensors then need new room. That is given back."""

    def __init__(self) -> None:
        self.needed: int | None = None  # what one step touches

    def end_step(self) -> None:
        import psutil

        held = psutil.Process().memory_info().rss
        if self.needed is None:
            self.needed = held
        elif held > HEAP_SLACK * self.needed and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self.needed = None


def serve_parent(parent: int) -> None:
    """Make this helper process end when its parent does, together with the programs that it has started.

    The stop signals are left to the parent.
    """
    os.setpgid(0, 0)  # a signal to the run's process group then also misses the programs that a reward or tool runs
    outlast_stop_signals()
    # This process may be killed at a time limit, with no chance to clean up. The shell's input then closes.
    _sentinels.append(subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE))

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        kill_process_tree(os.getpid())

    threading.Thread(target=watch, daemon=True).start()


def kill_process_tree(pid: int) -> None:
    """Kill a helper process, its process group, and those of its descendants that have left the group."""
    import psutil

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(OSError):  # it may not lead a group yet
        os.kill(pid, signal.SIGKILL)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Processes that start inside are born deaf to the stop signals.

    Terminals, containers and SLURM signal every process at once, and the controller needs them in order to save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def outlast_stop_signals() -> None:
    """For such a process that runs users' code: hear the signals and do nothing. Its children hear them as usual."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While records pile up, Python's cycle collector would walk all of them again and again, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def poll(look: Callable[[], T], good: Callable[[T], object], seconds: float) -> T:
    """What `look` gives once that is good, or when the time is up."""
    from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

    retrying = Retrying(
        retry=retry_if_result(lambda seen: not good(seen)),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(seconds),
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )
    return retrying(look)


def report_checkpoint() -> None:
    """Tell what started this process, such as a SLURM job, that the run has got further."""
    if path := os.environ.get(UNTIL_SAVED):
        with suppress(OSError):
            os.unlink(path)
