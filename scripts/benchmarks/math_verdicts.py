"""Count how often the maths reward agrees with GSM8K's published verdicts, and with math-verify's.

ORARL_DATA=... python scripts/benchmarks/math_verdicts.py
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from math_verify import parse, verify

from orarl.tasks import get_task
from orarl.types import Record

PUBLISHED = "the published verdicts"
MATH_VERIFY = "math-verify"
SHOWN_CHARACTERS = 40  # of the end of a solution


class Verdicts(NamedTuple):
    """Whether one model's solution to one problem is correct."""

    description: str
    ours: bool
    others: dict[str, bool]  # by judge


def verdicts(path: Path) -> Iterator[Verdicts]:
    """Yield the verdicts on each graded solution. math-verify judges only those that mark their final answer."""
    task = get_task("math")
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        row = json.loads(line)
        record = Record(f"line {line_number}", row["question"], row["ground_truth"], "math")
        (label,) = task.truth(record)
        graded_by_model = {model: graded for model, graded in row.items() if isinstance(graded, dict)}
        for model, graded in graded_by_model.items():
            solution = graded["solution"]
            scores = task.score(solution, record)
            others = {PUBLISHED: graded["is_correct"]}
            if scores["format"]:
                others[MATH_VERIFY] = verify(parse(label), parse(solution))
            description = f"{record.where}, {model}: {solution[-SHOWN_CHARACTERS:]!r} for {label}"
            yield Verdicts(description, bool(scores["overall"]), others)


def main() -> None:
    """Print the agreement with each judge, and the solutions on which we differ."""
    solutions = list(verdicts(Path(os.environ["ORARL_DATA"], "gsm8k", "graded_solutions.jsonl")))
    for judge in (PUBLISHED, MATH_VERIFY):
        judged = [solution for solution in solutions if judge in solution.others]
        disputed = [solution for solution in judged if solution.ours != solution.others[judge]]
        print(f"{len(judged) - len(disputed)} of {len(judged)} agree with {judge}")
        for solution in disputed:
            print(solution.description)


if __name__ == "__main__":
    main()
