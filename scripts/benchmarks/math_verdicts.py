"""Agreement of the maths reward with GSM8K's published verdicts on model solutions. Needs ORARL_DATA."""

import json
import os
from pathlib import Path

from orarl.tasks import get_task
from orarl.types import Record


def disagreements(path: Path) -> tuple[int, list[str]]:
    """How many solutions there are, and those that we grade otherwise."""
    task, total, found = get_task("math"), 0, []
    for number, row in enumerate(map(json.loads, path.read_bytes().splitlines()), 1):
        record = Record(f"line {number}", row["question"], row["ground_truth"], "math")
        for model, graded in row.items():
            if isinstance(graded, dict):
                total += 1
                if bool(task.score(graded["solution"], record)["overall"]) != graded["is_correct"]:
                    found.append(f"{record.where}, {model}: {graded['solution'][-40:]!r} for {task.truth(record)}")
    return total, found


if __name__ == "__main__":
    count, wrong = disagreements(Path(os.environ["ORARL_DATA"]) / "gsm8k" / "graded_solutions.jsonl")
    print(f"{count - len(wrong)} of {count} verdicts agree", *wrong, sep="\n")
