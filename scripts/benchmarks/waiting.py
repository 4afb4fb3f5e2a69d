"""Time what a run waits for besides its steps' work: a slow judge, a few long responses, and reading its records.

ORARL_DATA=... python scripts/benchmarks/waiting.py COMMIT [--records N]

It times that commit and then this checkout, each in a fresh process. Both go through the command line.
"""

import argparse
import asyncio
import dataclasses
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
from pathlib import Path
from typing import Any

from commits import checkout

PARTS = ("responses", "starts")
LONG_SHARE = 0.1
LONG_TOKENS = 100
SHORT_TOKENS = 10
RECORDS_TO_VALIDATE = 256


async def judge(response: str) -> float:
    """Take a second to give a reward, as a remote judge would."""
    await asyncio.sleep(1)
    return len(response) % 3


def time_command(*settings: str) -> float:
    """Run `orarl.main` in this process, and return its seconds."""
    sys.argv[1:] = settings
    start = time.perf_counter()
    runpy.run_module("orarl.main", run_name="__main__")
    return time.perf_counter() - start


def with_uneven_limit(request: Any) -> Any:
    """Limit a request's tokens, so that one response in ten may be ten times as long as the others."""
    is_long = random.Random(str(request.seed)).random() < LONG_SHARE
    field = "limit" if hasattr(request, "limit") else "max_new_tokens"  # earlier commits have the first name
    return dataclasses.replace(request, **{field: LONG_TOKENS if is_long else SHORT_TOKENS})


def time_responses(folder: Path) -> dict[str, float]:
    """Time one step and one validation, with responses of uneven length and a slow judge."""
    from orarl.workers.group import WorkerGroup

    generate = WorkerGroup.generate
    validation_seconds = []

    def generate_unevenly(self: WorkerGroup, requests: list[Any], *args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        completions = generate(self, [with_uneven_limit(request) for request in requests], *args, **options)
        if options.get("greedy"):
            validation_seconds.append(time.perf_counter() - start)
        return completions

    WorkerGroup.generate = generate_unevenly  # type: ignore[method-assign,assignment]
    path = folder / "rows.jsonl"
    with path.open("w") as file:
        for index in range(RECORDS_TO_VALIDATE):
            print(json.dumps({"prompt": f"Write a long story about the number {index}."}), file=file)
    time_command(
        f"data.train_files={path}",
        f"data.val_files={path}",
        "validation.before_training=false",
        f"reward.function={Path(__file__).resolve()}:judge",
        "reward.concurrency=8",
        "algorithm=grpo",
        f"rollout.max_new_tokens={LONG_TOKENS}",
        "actor.lr=0",
        "trainer.steps=1",
        f"trainer.output_dir={folder / 'run'}",
    )
    step = json.loads((folder / "run" / "metrics.jsonl").read_bytes())
    return {
        "Seconds to sample a step's 32 responses": step["time/rollout_s"],
        "Seconds of waiting for the judge after that": step["time/reward_s"],
        f"Seconds to answer {RECORDS_TO_VALIDATE} validation records": sum(validation_seconds),
    }


def write_questions(path: Path, count: int) -> Path:
    """Write GSM8K's questions again and again, numbered so that no two records are equal."""
    lines = Path(os.environ["ORARL_DATA"], "gsm8k", "train.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    with path.open("w") as file:
        for index in range(count):
            row = rows[index % len(rows)]
            answer = row["answer"].rpartition(" ")[2]
            record = {"prompt": f"{index}. {row['question']}", "answer": answer, "task": "extractive_qa"}
            print(json.dumps(record), file=file)
    return path


def time_starts(folder: Path, count: int) -> dict[str, float]:
    """Time a dry run on this many records, and a second one that finds them in the cache."""

    def dry_run(path: Path) -> float:
        gc.collect()
        return time_command(f"data.train_files={path}", "trainer.dry_run=true")

    cache = folder / "cache"
    os.environ["ORARL_CACHE"] = str(cache)
    records = write_questions(folder / "many.jsonl", count)
    dry_run(write_questions(folder / "few.jsonl", 8))  # this pays for the imports
    first = dry_run(records)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    later = dry_run(records) if cache.exists() else first  # some commits have no cache
    return {
        f"Seconds to read and check {count:,} records": first,
        "Peak GiB in that": peak_gib,
        "Seconds at a later start": later,
    }


def time_in_child(commit: str, part: str, records: int) -> dict[str, float]:
    """Run one part in a fresh process, on the code of a commit. An empty commit stands for this checkout."""
    with checkout(commit) as root:
        command = [sys.executable, __file__, commit, f"--child={part}", f"--records={records}"]
        printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    """Print the table or, in a child process, one part's figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--child", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.child == "responses":
                figures = time_responses(Path(folder))
            else:
                figures = time_starts(Path(folder), arguments.records)
        print("\n" + json.dumps(figures))
        return

    print(f"| | {arguments.commit} | Today | Ratio |\n|---|---|---|---|")
    for part in PARTS:
        old = time_in_child(arguments.commit, part, arguments.records)
        new = time_in_child("", part, arguments.records)
        for title in new:
            print(f"| {title} | {old[title]:.1f} | {new[title]:.1f} | {old[title] / new[title]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
