"""The line that shows a run in the terminal: its phase, its running means, its validations and its time left."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

from tqdm import tqdm

logger = logging.getLogger(__name__)

RUNNING_STEPS = 10
# Each is shown as its mean over the phase's last steps. Supervised steps have none of them, and show their loss.
RUNNING_METRICS = (
    ("reward", "reward/mean", ".3f"),
    ("length", "rollout/length_mean", ".0f"),
    ("entropy", "actor/entropy", ".2f"),
)
SUPERVISED_METRICS = (("loss", "actor/loss", ".3f"),)


class TimeLeft(NamedTuple):
    """How long the run will still take."""

    seconds: float
    may_end_earlier: bool  # once its scores level off

    def __str__(self) -> str:
        prefix = "at most" if self.may_end_earlier else "about"
        return f"{prefix} {format_duration(self.seconds)}"


def format_duration(seconds: float) -> str:
    """Round a time as coarsely as it is known."""
    if seconds < 90:
        return f"{5 * round(seconds / 5)} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Progress:
    """Redraws one line on a terminal. Anywhere else, it prints a line for each step."""

    def __init__(self) -> None:
        self.recent: deque[dict[str, Any]] = deque(maxlen=RUNNING_STEPS)
        self.line: tqdm | None = None  # None in a user's own loop, whose length we do not know

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Keep the line at the bottom of the terminal inside this block."""
        with tqdm(bar_format="{desc}", dynamic_ncols=True, disable=None) as self.line:
            try:
                yield
            finally:
                self.line = None

    def show(self, metrics: dict[str, Any], scores: Sequence[float], total_steps: int, time_left: TimeLeft) -> None:
        """Show a finished step. `scores` are those of all validations so far."""
        if self.recent and has_samples(self.recent[-1]) != has_samples(metrics):
            self.recent.clear()
        self.recent.append(metrics)

        parts = self._running_means()
        if scores:
            parts.append(f"val {scores[-1]:.3f} (best {max(scores):.3f})")
        head = f"{'RL' if has_samples(metrics) else 'SFT'} step {metrics['step']}"
        if self.line is not None:
            head += f"/{total_steps}, {time_left} left"
        text = f"{head}: {', '.join(parts)}"
        if self.line is None or self.line.disable:
            logger.info("%s, %.1f s", text, metrics["time/step_s"])
        else:
            self.line.set_description_str(text)

    def _running_means(self) -> list[str]:
        parts = []
        for name, key, number_format in RUNNING_METRICS if has_samples(self.recent[-1]) else SUPERVISED_METRICS:
            values = [metrics[key] for metrics in self.recent if metrics.get(key) is not None]
            if values:
                parts.append(f"{name} {fmean(values):{number_format}}")
        return parts


def has_samples(metrics: dict[str, Any]) -> bool:
    """Tell a step of RL from a supervised one."""
    return "rollout/length_mean" in metrics or "reward/mean" in metrics
