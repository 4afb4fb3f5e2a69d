"""The run's draws: the sampler, a batch drawn ahead of its step, and how much of a curriculum has been seen."""

from collections import Counter
from typing import Any

from orarl.batch import Metrics
from orarl.data.curriculum import Curriculum
from orarl.data.samplers import Sampler


class Draws:
    """A sampler, of which one batch may be drawn before its step."""

    def __init__(self, sampler: Sampler, steps_before: int = 0) -> None:
        """`steps_before` are the run's steps before this sampler's first."""
        self.sampler, self.steps_before = sampler, steps_before
        self.ahead: list[int] = []
        self.seen: set[int] = set()
        self.seen_by_level: Counter[int] = Counter()
        self.in_step: Counter[int] = Counter()

    def look_ahead(self, count: int, step: int) -> list[int]:
        """The first batch of `step`, early. Call it after the last draw of the step before, and nothing changes."""
        self.ahead = self.sampler.draw(count, step - 1 - self.steps_before)
        return self.ahead

    def take(self, count: int, step: int) -> list[int]:
        rows, self.ahead = self.ahead or self.sampler.draw(count, step - 1 - self.steps_before), []
        if isinstance(self.sampler, Curriculum):
            self.in_step.update(self.sampler.levels[row] for row in rows)
            self._see(self.sampler, rows)
        return rows

    def _see(self, sampler: Curriculum, rows: list[int]) -> None:
        self.seen_by_level.update(sampler.levels[row] for row in set(rows) - self.seen)
        self.seen.update(rows)

    def end_step(self, step: int) -> Metrics:
        if not isinstance(self.sampler, Curriculum):
            return {}
        metrics = {"difficulty": self.sampler.difficulty(step - 1 - self.steps_before), "seen": len(self.seen)}
        metrics["coverage"] = len(self.seen) / len(self.sampler.levels)
        for level, bucket in self.sampler.buckets.items():
            seen = self.seen_by_level[level]
            metrics |= {f"draws/{level}": self.in_step[level], f"seen/{level}": seen}
            metrics[f"coverage/{level}"] = seen / len(bucket)
        self.in_step.clear()
        return {f"curriculum/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state_dict(), "ahead": self.ahead, "seen": sorted(self.seen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sampler.load_state_dict(state["sampler"])
        self.ahead = state["ahead"]
        if isinstance(self.sampler, Curriculum):
            self._see(self.sampler, state["seen"])
