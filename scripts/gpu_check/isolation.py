"""Run one check in a process of its own, so that one which fails, hangs or breaks CUDA costs only its row."""

import importlib
import logging
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from orarl.runtime.process import prepare_process


def failed(error: Exception) -> str:
    """The verdict of a row. The whole traceback goes to the error stream."""
    traceback.print_exception(error)
    return f"FAILED: {type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"


def _serve(module: str, name: str, tiny: bool, folder: str, results: Connection) -> None:
    os.environ.update(ORARL_CACHE=folder, HF_HUB_DISABLE_PROGRESS_BARS="1")
    prepare_process()
    logging.getLogger("orarl").setLevel(logging.WARNING)
    try:
        for row in importlib.import_module(module).rows(name, tiny, Path(folder)):
            results.send(row)
    except Exception as error:
        results.send([name, failed(error)])


def isolated(module: str, name: str, tiny: bool, seconds: float) -> Iterator[list[str]]:
    """What `module.rows` yields for a model, and one more row if it dies or runs out of time. Rows end in a verdict."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_serve, args=(module, name, tiny, folder, sender))
        process.start()
        sender.close()
        deadline = time.monotonic() + seconds
        try:
            while receiver.poll(max(0, deadline - time.monotonic())):
                yield receiver.recv()
            yield [name, f"FAILED: not done after {seconds:.0f} s"]
        except EOFError:
            process.join(10)
            if process.exitcode:
                yield [name, f"FAILED: its process ended with code {process.exitcode}"]
        finally:
            process.kill()
            process.join()
