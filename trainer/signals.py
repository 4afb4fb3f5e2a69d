"""Turn a stop signal into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orarl.errors import Stopped
from orarl.runtime.subprocesses import STOP_SIGNALS


class StopSignals:
    """Holds a stop signal back until the trainer is at a point where it can save."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.active = False

    def raise_if_received(self) -> None:
        if self.received is not None:
            raise Stopped(self.received)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside this block a signal is only noted. A second Ctrl-C raises `KeyboardInterrupt` at once."""
        previous = {number: signal.signal(number, self._on_signal) for number in _signals_to_catch()}
        self.active = True
        try:
            yield
        finally:
            self.active = False
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, _frame: Any) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        message = "Finishing this step, then saving."
        if number == signal.SIGINT:
            message += " Ctrl-C again stops at once, without saving."
        with suppress(OSError):
            os.write(2, f"\n{message}\n".encode())


def _signals_to_catch() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []  # only the main thread may set handlers
    numbers: list[int] = list(STOP_SIGNALS)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    return numbers
