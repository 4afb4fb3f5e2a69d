"""What a run waits for, besides its steps' own work: a slow judge, a few long replies, and reading its records.

ORARL_DATA=... python scripts/benchmarks/waiting.py COMMIT [--records N]

It times that commit and then this checkout, each in a fresh process. Both go through the command line.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from commits import checkout


async def judge(response: str) -> float:
    await asyncio.sleep(1)
    return len(response) % 3


def run(*settings: str) -> float:
    sys.argv[1:], start = settings, time.perf_counter()
    runpy.run_module("orarl.main", run_name="__main__")
    return time.perf_counter() - start


def replies(folder: Path, _: int) -> dict[str, float]:
    """A reply in ten may be ten times as long as the others."""
    from orarl.workers.group import WorkerGroup

    generate, seconds = WorkerGroup.generate, []

    def mixed(self: WorkerGroup, requests: list[Any], *args: Any, **options: Any) -> Any:
        limits = (100 if random.Random(str(request.seed)).random() < 0.1 else 10 for request in requests)
        start = time.perf_counter()
        done = generate(self, [replace(r, limit=n) for r, n in zip(requests, limits, strict=True)], *args, **options)
        seconds.append((time.perf_counter() - start) * options.get("greedy", False))
        return done

    WorkerGroup.generate = mixed  # type: ignore[method-assign,assignment]
    rows = (json.dumps({"prompt": f"Write a long story about the number {n}."}) + "\n" for n in range(256))
    (path := folder / "rows.jsonl").write_text("".join(rows))
    data = f"data.train_files={path}", f"data.val_files={path}", "validation.before_training=false"
    reward = f"reward.function={Path(__file__).resolve()}:judge", "algorithm=grpo", "reward.concurrency=8"
    run(*data, *reward, "rollout.max_new_tokens=100", "actor.lr=0", "trainer.steps=1", f"trainer.output_dir={folder}/a")
    step = json.loads((folder / "a" / "metrics.jsonl").read_bytes())
    return {
        "Seconds to sample a step's 32 replies": step["time/rollout_s"],
        "Seconds of waiting for the judge after that": step["time/reward_s"],
        "Seconds to answer 256 validation records": sum(seconds),
    }


def starts(folder: Path, count: int) -> dict[str, float]:
    """Dry runs on GSM8K's questions, numbered so that no two are equal. A small one first does the imports."""
    source = Path(os.environ["ORARL_DATA"], "gsm8k", "train.jsonl").read_bytes().splitlines()
    pairs = [(row["question"], row["answer"].rpartition(" ")[2]) for row in map(json.loads, source)]
    for size in (8, count):
        with (folder / f"{size}.jsonl").open("w") as file:
            for number in range(size):
                question, answer = pairs[number % len(pairs)]
                row = {"prompt": f"{number}. {question}", "answer": answer, "task": "extractive_qa"}
                file.write(json.dumps(row) + "\n")

    def dry_run(size: int) -> float:
        gc.collect()
        return run(f"data.train_files={folder}/{size}.jsonl", "trainer.dry_run=true")

    os.environ["ORARL_CACHE"] = str(folder / "cache")
    dry_run(8)
    first = dry_run(count)
    return {
        f"Seconds to read and check {count:,} records": first,
        "Peak GiB in that": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "Seconds at a later start": dry_run(count) if (folder / "cache").exists() else first,  # nothing was kept
    }


PARTS = {part.__name__: part for part in (replies, starts)}


def in_a_process(commit: str, part: str, records: int) -> dict[str, float]:
    with checkout(commit) as root:
        command = [sys.executable, __file__, commit, f"--child={part}", f"--records={records}"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--child", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        from orarl.runtime.process import prepare_process

        prepare_process()
        with tempfile.TemporaryDirectory() as folder:
            print("\n" + json.dumps(PARTS[arguments.child](Path(folder), arguments.records)))
        return
    print(f"| | {arguments.commit} | Today | Ratio |\n|---|---|---|---|")
    for part in PARTS:
        old, new = (in_a_process(commit, part, arguments.records) for commit in (arguments.commit, ""))
        for title in new:
            print(f"| {title} | {old[title]:.1f} | {new[title]:.1f} | {old[title] / new[title]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
