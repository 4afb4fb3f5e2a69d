"""Environments as they are written for TRL. No torch here: their processes import this."""

import asyncio
import os
import random
import subprocess
import threading
import time
from pathlib import Path


class Counter:
    """It draws its target from the global generator, and holds something that cannot be pickled."""

    def reset(self, **row):
        self.target = random.randint(2, 6)
        self.count = 0
        self.lock = threading.Lock()
        return f" Reach {self.target}."

    async def echo(self, times: int) -> int:
        """Count on.

        Args:
            times: By how much.
        """
        await asyncio.sleep(0)
        self.count += times
        return self.count

    def get_reward(self):
        return 1 / (1 + abs(self.target - self.count))


def count_of(completions, environments):
    return [environment.count / 100 for environment in environments]


class Unruly:
    def reset(self, broken=False, **row):
        if broken:
            raise KeyError("no level")
        self.calls = 0
        self.done = False

    def act(self, how: str) -> str:
        """Do as told.

        Args:
            how: A number of seconds to sleep, or exit, raise or win.
        """
        self.calls += 1
        self.done = how == "win"
        if how == "exit":
            os._exit(3)
        if not self.done:
            time.sleep(float(how))
        return f"call {self.calls}"

    def get_reward(self):
        return float(self.done)


class Undocumented:
    def reset(self, **row):
        pass

    def close(self):
        pass


class Unrewarded:
    reset = Counter.reset
    echo = Counter.echo


class Painter:
    """What it shows depends on the calls so far."""

    def reset(self, **row):
        self.count = 0
        return [{"type": "text", "text": "See: "}, {"type": "image", "image": self._picture()}]

    def echo(self, times: int) -> list:
        """Paint.

        Args:
            times: How much.
        """
        self.count += times
        return [{"type": "image", "image": self._picture()}, {"type": "text", "text": "done"}]

    def get_reward(self):
        return 1 + self.count

    def _picture(self):
        from PIL import Image

        return Image.effect_mandelbrot((96, 64), (-2, -1, 1 - self.count / 4, 1), 20)


class Flaky(Unruly):
    """Each character of the file `faults` fails one reset."""

    def reset(self, faults, **row):
        path = Path(faults)
        remaining = path.read_text()
        if remaining:
            path.write_text(remaining[1:])
            raise ConnectionError("busy")
        super().reset()


class Launcher(Unruly):
    """Starts two programs, of which one leaves the process group, and says their ids."""

    def reset(self, **row):
        super().reset()
        inside = subprocess.Popen(["sleep", "60"])
        outside = subprocess.Popen(["sleep", "60"], start_new_session=True)
        return f"{inside.pid} {outside.pid}"
