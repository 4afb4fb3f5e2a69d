"""Set-up that every process of a run does once, and the file by which a run tells its launcher of progress."""

import logging
import os
import sys
from contextlib import suppress

from orarl.errors import printable
from orarl.runtime.heap import keep_freed_memory

ATTEMPTS_FILE_VARIABLE = "ORARL_REMOVE_WHEN_SAVED"  # names the file that `report_checkpoint` removes
QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "VERL_LOGGING_LEVEL": "ERROR",  # on CPU, verl warns that it is "falling back to nvidia"
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# On a CPU, oneDNN and torch each keep a kernel for every shape of a product, and each step has new shapes. Their usual
# 1,024 entries fragment the heap until a third of a step is spent in malloc. This many still cover one layer's shapes.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}


def prepare_process() -> None:
    """Quieten the libraries, send our log to standard error, and tune the allocator. A second call changes nothing."""
    os.environ.update(library_settings())
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logger = logging.getLogger("orarl")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    keep_freed_memory()


def library_settings() -> dict[str, str]:
    """Return the environment variables that libraries read at their start. Values that the user has set win."""
    defaults = QUIET_LIBRARIES | KERNEL_CACHES
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the newer name of the same variable
        # Micro-batches differ in size. With fixed segments, the gaps between them take a tenth of a card.
        defaults["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: os.environ.get(name, default) for name, default in defaults.items()}


def allotted_cpus() -> int:
    """Return the number of CPUs that this job may use. Under SLURM, the process may be able to run on more."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, int(os.environ.get("SLURM_CPUS_ON_NODE", visible)))


def report_checkpoint() -> None:
    """Tell the launcher, such as `orarl.slurm`, that the run has saved a new checkpoint."""
    attempts_file = os.environ.get(ATTEMPTS_FILE_VARIABLE)
    if attempts_file:
        with suppress(OSError):
            os.unlink(attempts_file)


class _StderrHandler(logging.Handler):
    """Prints each message without secrets, and above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # a terminal that has closed must not keep the run from saving
            tqdm.write(printable(record.getMessage()), file=sys.stderr)
