"""Work out a chain of matrix operations with tools. The reward is for the answer, and a little for tidy play."""

import json
from typing import Any

from orarl.data.teacher import teacher_calls
from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.parsing import last_block, mean, number
from orarl.types import Episode, Record, Turn

TOOLS = ("matrix_transpose", "matrix_cofactor", "determinant", "matrix_trace", "frobenius_norm", "matrix_rank")
Value = float | tuple[tuple[float, ...], ...]


def read_value(value: Any) -> Value | None:
    """A number or a matrix, from itself or from JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return number(value)
    if not isinstance(value, list):
        return number(value)
    if not value or not all(isinstance(row, list) and None not in map(number, row) for row in value):
        return None
    return tuple(tuple(map(float, row)) for row in value)


def same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return isinstance(first, float) and isinstance(second, float) and abs(first - second) <= 1e-6


def _thinks(turn: Turn) -> bool:
    return "</think>" in turn.text.partition("<think>")[2]


class LinearAlgebra(Task):
    name = "linear_algebra"
    aliases = ("linalg",)
    instruction = "End with <think>...</think><answer>...</answer>."
    max_new_tokens = 512
    tools = tuple(f"orarl.data.generated.matrices:{name}" for name in TOOLS)

    def truth(self, record: Record) -> Value:
        if (value := read_value(record.answer)) is None:
            raise ValueError(f"the answer {brief(record.answer)} is neither a number nor a matrix")
        return value

    def oracle(self, record: Record) -> str:
        self.truth(record)
        return f"<think>Done.</think><answer>{super().oracle(record).strip()}</answer>"

    def parse(self, response: str) -> Value | None:
        return read_value(last_block(response))

    def score(self, response: str, record: Record) -> dict[str, float]:
        return self.score_episode(Episode((Turn(response),)), record)

    def score_episode(self, episode: Episode, record: Record) -> dict[str, float]:
        """`accuracy` is stricter than `correct`: the answer must also be what one of the episode's calls returned."""
        calls, final, truth = episode.calls, episode.turns[-1], self.truth(record)
        if episode.stopped or not calls:
            correct = not episode.stopped and same(self.parse(final.text), truth)
            return {"overall": -1.0 if episode.stopped else -0.3, "correct": float(correct), "accuracy": 0.0}
        correct = same(self.parse(final.text), truth)
        tidy = (sum(map(_thinks, calls)) + _thinks(final) + 2 * (last_block(final.text) is not None)) / (len(calls) + 3)
        success, teacher = mean(not call.failed for call in calls), teacher_calls(record)
        extra = 0 if teacher is None else min(3, max(0, len(calls) - len(teacher)))
        return {
            "overall": (10 * correct + tidy + success - extra) / 12,
            "correct": float(correct),
            "accuracy": float(correct and any(same(read_value(call.result), truth) for call in calls)),
            "format": tidy,
            "success": success,
            "extra_calls": float(extra),
        }
