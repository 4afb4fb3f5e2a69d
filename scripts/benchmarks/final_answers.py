"""Measure what each method does to a model that shows its working, when the labels are final answers only.

.venv/bin/python scripts/benchmarks/final_answers.py FOLDER [METHOD ...]

The task is to add four two-digit numbers. A few steps of SFT on 32 worked sums make the starting model. Each method
then takes 20 steps on 1,000 sums whose label is the result alone. Finished runs are not repeated.
"""

import json
import random
import sys
from itertools import accumulate
from pathlib import Path
from statistics import mean
from typing import Any

from orarl.runtime import atomic
from orarl.runtime.process import prepare_process
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import train

SFT_STEPS = 8
METHOD_STEPS = 20
DEFAULT_METHODS = ["orarl", "grpo"]


def make_sums(count: int, generator: random.Random, with_working: bool = False) -> list[dict[str, Any]]:
    """Return records that each ask for the sum of four numbers."""
    records = []
    for _ in range(count):
        terms = [generator.randint(11, 99) for _ in range(4)]
        totals = list(accumulate(terms))
        record = {
            "prompt": f"What is {' + '.join(map(str, terms))}? End with <answer>number</answer>.",
            "answer": str(totals[-1]),
        }
        if with_working:
            record["solution"] = "\n".join(f"{totals[i]} + {terms[i + 1]} = {totals[i + 1]}" for i in range(3))
        records.append(record)
    return records


def train_on_sums(folder: Path, name: str, train_file: str, settings: list[str]) -> RunFolder:
    """Train the run `name` on one of the files in `folder`."""
    shared_settings = [
        f"trainer.output_dir='{folder / name}'",
        f"data.train_files='{folder / train_file}'",
        f"data.val_files='{folder / 'val.jsonl'}'",
        "data.task=math",
        "validation.before_training=false",
        "trainer.val_every=0",
        "rollout.max_new_tokens=52",
    ]
    return train(load_config(shared_settings + settings))


def format_row(title: str, run: RunFolder, step: int) -> str:
    """Return the table's row for a run's validation at this step."""
    samples = [json.loads(line) for line in run.samples("val", step).read_bytes().splitlines()]
    score = mean(sample["reward"]["overall"] for sample in samples)
    share_with_working = mean("=" in sample["response"] for sample in samples)
    return f"| {title} | {score:.2f} | {share_with_working:.0%} |"


def main() -> None:
    """Train the starting model and each method, and print the table."""
    prepare_process()
    folder = Path(sys.argv[1]).absolute()
    methods = sys.argv[2:] or DEFAULT_METHODS

    generator = random.Random(0)
    atomic.write_lines(folder / "worked.jsonl", make_sums(32, generator, with_working=True))
    atomic.write_lines(folder / "answers.jsonl", make_sums(1000, generator))
    atomic.write_lines(folder / "val.jsonl", make_sums(96, generator))

    sft_settings = ["algorithm=sft", "actor.lr=1e-4", f"trainer.steps={SFT_STEPS}"]
    start = train_on_sums(folder, "start", "worked.jsonl", sft_settings)
    rows = [format_row("the start", start, SFT_STEPS)]
    for method in methods:
        settings = [
            f"algorithm={method}",
            f"model.path='{start.path / 'model'}'",
            "actor.lr=2e-5",
            f"trainer.steps={METHOD_STEPS}",
        ]
        run = train_on_sums(folder, method, "answers.jsonl", settings)
        rows.append(format_row(f"`{method}`", run, METHOD_STEPS))

    print("| Method | Score | Responses that show working |")
    print("|---|---|---|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
