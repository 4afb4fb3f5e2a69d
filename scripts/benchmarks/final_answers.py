"""What each method does to a model that shows its working, when the labels are final answers only.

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

from orarl.config.loading import load_config
from orarl.runtime import atomic
from orarl.runtime.process import prepare_process
from orarl.trainer.build import train
from orarl.trainer.run.folder import RunFolder

STEPS = 20


def sums(count: int, generator: random.Random, worked: bool = False) -> list[dict[str, Any]]:
    records = []
    for _ in range(count):
        terms = [generator.randint(11, 99) for _ in range(4)]
        totals = list(accumulate(terms))
        prompt = f"What is {' + '.join(map(str, terms))}? End with <answer>number</answer>."
        working = "\n".join(f"{totals[n]} + {terms[n + 1]} = {totals[n + 1]}" for n in range(3))
        records.append({"prompt": prompt, "answer": str(totals[-1])} | ({"solution": working} if worked else {}))
    return records


def describe(name: str, run: RunFolder, step: int) -> str:
    replies = [json.loads(line) for line in run.samples("val", step).read_bytes().splitlines()]
    score = mean(reply["reward"]["overall"] for reply in replies)
    return f"| {name} | {score:.2f} | {mean('=' in reply['response'] for reply in replies):.0%} |"


def main() -> None:
    prepare_process()
    folder, generator = Path(sys.argv[1]).absolute(), random.Random(0)
    atomic.write_lines(folder / "worked.jsonl", sums(32, generator, worked=True))
    atomic.write_lines(folder / "answers.jsonl", sums(1000, generator))
    atomic.write_lines(folder / "val.jsonl", sums(96, generator))

    def run(name: str, records: str, *settings: str) -> RunFolder:
        shared = [f"trainer.output_dir='{folder / name}'", f"data.train_files='{folder / records}'"]
        shared += [f"data.val_files='{folder / 'val.jsonl'}'", "validation.before_training=false"]
        return train(load_config([*shared, "data.task=math", "rollout.max_new_tokens=52", *settings]))

    start = run("start", "worked.jsonl", "algorithm=sft", "actor.lr=1e-4", "trainer.steps=8")
    lines = ["| Method | Score | Replies that show working |", "|---|---|---|", describe("the start", start, 8)]
    for method in sys.argv[2:] or ["orarl", "grpo"]:
        settings = [f"model.path='{start.path / 'model'}'", "actor.lr=2e-5", f"trainer.steps={STEPS}"]
        lines.append(describe(f"`{method}`", run(method, "answers.jsonl", f"algorithm={method}", *settings), STEPS))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
