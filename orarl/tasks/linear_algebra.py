"""Work out a chain of matrix operations with tools. The reward is for the answer, and a little for tidy play."""

import json
from typing import Any

from orarl.data.teacher import teacher_calls
from orarl.errors import brief
from orarl.tasks.base import Task
from orarl.tasks.metrics import mean
from orarl.tasks.parsing import last_payload, to_float
from orarl.types import Episode, Record, Turn

TOOLS = ("matrix_transpose", "matrix_cofactor", "determinant", "matrix_trace", "frobenius_norm", "matrix_rank")
TOLERANCE = 1e-6
STOPPED_REWARD = -1.0  # for an episode that a limit ended
NO_CALL_REWARD = -0.3  # for one that called no tool, even if its answer is right
# A right answer has this weight. Format and successful calls have 1 each, and each extra call costs 1.
CORRECT_WEIGHT = 10
MAX_POINTS = CORRECT_WEIGHT + 2
MAX_PENALISED_CALLS = 3
ANSWER_TAG_WEIGHT = 2  # within the format score, in which each turn's thought has 1

Value = float | tuple[tuple[float, ...], ...]  # a number or a matrix


class LinearAlgebra(Task):
    """The response calls matrix tools, and then gives a number or a matrix in answer tags."""

    name = "linear_algebra"
    aliases = ("linalg",)
    instruction = "End with <think>...</think><answer>...</answer>."
    max_new_tokens = 512
    tools = tuple(f"orarl.data.generated.matrices:{name}" for name in TOOLS)

    def truth(self, record: Record) -> Value:
        value = _read_value(record.answer)
        if value is None:
            raise ValueError(f"the answer {brief(record.answer)} is neither a number nor a matrix")
        return value

    def oracle(self, record: Record) -> str:
        self.truth(record)  # This raises if the label is unusable.
        return f"<think>Done.</think><answer>{super().oracle(record).strip()}</answer>"

    def parse(self, response: str) -> Value | None:
        return _read_value(last_payload(response))

    def score(self, response: str, record: Record) -> dict[str, float]:
        return self.score_episode(Episode((Turn(response),)), record)

    def score_episode(self, episode: Episode, record: Record) -> dict[str, float]:
        """Score an episode. `accuracy` is stricter than `correct`: one of its calls must have returned the answer."""
        label = self.truth(record)
        if episode.stopped:
            return {"overall": STOPPED_REWARD, "correct": 0.0, "accuracy": 0.0}
        calls = episode.calls
        final_turn = episode.turns[-1]
        correct = _are_close(self.parse(final_turn.text), label)
        if not calls:
            return {"overall": NO_CALL_REWARD, "correct": float(correct), "accuracy": 0.0}

        was_computed = correct and any(_are_close(_read_value(call.result), label) for call in calls)
        format_score = _format_score(calls, final_turn)
        success = mean(not call.failed for call in calls)
        needed_calls = teacher_calls(record)
        extra_calls = 0
        if needed_calls is not None:
            extra_calls = min(MAX_PENALISED_CALLS, max(0, len(calls) - len(needed_calls)))
        return {
            "overall": (CORRECT_WEIGHT * correct + format_score + success - extra_calls) / MAX_POINTS,
            "correct": float(correct),
            "accuracy": float(was_computed),
            "format": format_score,
            "success": success,
            "extra_calls": float(extra_calls),
        }


def _format_score(calls: list[Turn], final_turn: Turn) -> float:
    """Return the share of the points for a thought in each turn, and for answer tags in the last."""
    turns = [*calls, final_turn]
    points = sum("</think>" in turn.text.partition("<think>")[2] for turn in turns)
    if last_payload(final_turn.text) is not None:
        points += ANSWER_TAG_WEIGHT
    return points / (len(turns) + ANSWER_TAG_WEIGHT)


def _read_value(value: Any) -> Value | None:
    """Return a number or a matrix, from itself or from its JSON. Return None for anything else."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return to_float(value)
    if not isinstance(value, list):
        return to_float(value)
    rows = []
    for row in value:
        if not isinstance(row, list) or any(to_float(entry) is None for entry in row):
            return None
        rows.append(tuple(float(entry) for entry in row))
    return tuple(rows) or None


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_close, first, second))
    return isinstance(first, float) and isinstance(second, float) and abs(first - second) <= TOLERANCE
