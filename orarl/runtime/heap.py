"""When a process keeps the memory that it has freed, and when it gives that back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

MAX_GROWTH = 1.1  # giving memory back costs the next step its page faults, so it waits for this much growth


def keep_freed_memory() -> None:
    """Tell glibc to keep freed tensors' memory. By default, every step would pay to fault it in again."""
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Free what sits in reference cycles, such as a finished job's model, and give all unused memory back."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    _trim_heap()


class HeapTrimmer:
    """Gives kept memory back once it has fragmented.

    Small lasting objects split the memory that glibc keeps. Large tensors then need new room, and the process grows.
    """

    def __init__(self) -> None:
        self.baseline_bytes: int | None = None  # the resident size after the first step since a trim

    def end_step(self) -> None:
        """Trim the heap if the process has outgrown its baseline."""
        import psutil

        resident_bytes = psutil.Process().memory_info().rss
        if self.baseline_bytes is None:
            self.baseline_bytes = resident_bytes
        elif resident_bytes > MAX_GROWTH * self.baseline_bytes:
            _trim_heap()
            self.baseline_bytes = None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's cycle collector. While records pile up, it would walk them again and again, and free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _trim_heap() -> None:
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
