"""Agreement of the maths reward with GSM8K's published verdicts, and with math-verify's. Needs ORARL_DATA."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from math_verify import parse, verify

from orarl.tasks import get_task
from orarl.types import Record


def verdicts(path: Path) -> Iterator[tuple[str, bool, dict[str, bool]]]:
    """Of each model's solution: its place and ending, our verdict, and the others'. math-verify judges marked ones."""
    task = get_task("math")
    for number, row in enumerate(map(json.loads, path.read_bytes().splitlines()), 1):
        record = Record(f"line {number}", row["question"], row["ground_truth"], "math")
        for model, graded in row.items():
            if isinstance(graded, dict):
                text, (label,) = graded["solution"], task.truth(record)
                scores, others = task.score(text, record), {"the published verdicts": graded["is_correct"]}
                others |= {"math-verify": verify(parse(label), parse(text))} if scores["format"] else {}
                yield f"{record.where}, {model}: {text[-40:]!r} for {label}", bool(scores["overall"]), others


if __name__ == "__main__":
    found = list(verdicts(Path(os.environ["ORARL_DATA"]) / "gsm8k" / "graded_solutions.jsonl"))
    for judge in ("the published verdicts", "math-verify"):
        judged = [(place, ours == others[judge]) for place, ours, others in found if judge in others]
        print(f"{sum(same for _, same in judged)} of {len(judged)} agree with {judge}")
        print(*(place for place, same in judged if not same), sep="\n")
