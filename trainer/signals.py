"""Turn a stop signal into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orarl.errors import Stopped
from orarl.runtime.process import STOP_SIGNALS


class StopRequest:
    """Holds a stop signal until the loop is at a point where it can save."""

    def __init__(self) -> None:
        self.number: int | None = None

    def check(self) -> None:
        if self.number is not None:
            raise Stopped(self.number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [*STOP_SIGNALS] if threading.current_thread() is threading.main_thread() else []
        if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        before = {number: signal.signal(number, self._hear) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _hear(self, number: int, _: Any) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
        again = " Ctrl-C again stops at once, without saving." if number == signal.SIGINT else ""
        with suppress(OSError):
            os.write(2, f"\nFinishing this step, then saving.{again}\n".encode())
