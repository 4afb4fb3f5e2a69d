"""Time a step beside TRL's GRPOTrainer, on the same rows, model and threads.

ORARL_DATA=... .venv/bin/python scripts/benchmarks/speed.py [WORK ...] [--trainers orarl grpo sft trl ...]

| Trainer | Is |
|---|---|
| `orarl`, `grpo`, `sft` | that method, with `model.dtype=auto`. `orarl:float32` names a dtype |
| `orarl@COMMIT` | ours as of that commit, run by its own copy of this script |
| `trl` | TRL in the fastest setting that we found for the work. `trl:search` looks for that again |
| `trl:4:vllm:bfloat16` | TRL with micro-batches of 4 rows, and any of `vllm`, `continuous` and `bfloat16` |

Each trainer runs alone in a fresh process. Of several steps the first is warm-up. With --rounds, the trainers take
turns so often, and each figure is the median.
"""

import argparse
import json
import math
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from commits import ROOT, checkout
from trainers import fastest_dtype, run_orarl, run_trl
from works import WORKS, Work

Figures = dict[str, float]
COLUMNS = {"time/step_s": "Step, s", "time/rollout_s": "Rollout, s", "time/update_s": "Update, s", "peak": "Peak GiB"}


def measure(name: str, work: Work, steps: int) -> Figures:
    """Run a trainer in this process, and return its mean times and its peak memory."""
    from orarl.runtime.process import prepare_process

    prepare_process()  # TRL gets our allocator settings too
    run = run_trl if name.startswith("trl") else run_orarl
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps(row) + "\n" for row in work.rows()[: max(1, steps) * work.prompts]))
        history = run(name, work, rows, steps, f"{folder}/run")
    timed = history[1:] or history
    figures = {key: mean(step[key] for step in timed) for key in COLUMNS if key in timed[0]}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return figures


def measure_in_child(name: str, work: str, steps: int, prompts: int) -> Figures | None:
    """Run `measure` in a fresh process. Return None if it fails."""
    trainer, _, commit = name.partition("@")
    options = [work, "--child", f"--trainers={trainer}", f"--steps={steps}", f"--prompts={prompts}"]
    with checkout(commit) as root:
        if commit:
            shutil.copy(Path(__file__).with_name("works.py"), root / "scripts" / "benchmarks")
        command = [sys.executable, str(root / Path(__file__).resolve().relative_to(ROOT)), *options]
        child = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(root)})
    if child.returncode:
        print(f"{name} failed with code {child.returncode}: {child.stderr[-600:]}", file=sys.stderr, flush=True)
        return None
    figures = json.loads([line for line in child.stdout.splitlines() if line.startswith('{"')][-1])
    print(f"{work}, {name}, {prompts} prompts: {figures}", file=sys.stderr, flush=True)
    return figures


def search_trl(label: str) -> str:
    """Find TRL's fastest way to sample the whole batch, and then its fastest micro-batch for one prompt's update."""
    work = WORKS[label]
    precision = f":{fastest_dtype()}"

    def seconds(name: str, stage: str, steps: int, prompts: int) -> float:
        figures = measure_in_child(name + precision, label, steps, prompts)
        return figures[f"time/{stage}_s"] if figures else math.inf

    engine = min(("", ":vllm", ":continuous"), key=lambda name: seconds(f"trl:2{name}", "rollout", 0, work.prompts))
    rows = min(work.micro_batches, key=lambda size: seconds(f"trl:{size}", "update", 1, 1))
    return f"trl:{rows}{engine}{precision}"


def print_work(label: str, turns: list[str], steps: int, prompts: int) -> bool:
    """Run the trainers in this order, print a row for each, and tell whether all of them worked."""
    results: dict[str, list[Figures | None]] = {}
    full_names = {"trl": f"{WORKS[label].trl}:{fastest_dtype()}"}
    if "trl:search" in turns:
        full_names["trl:search"] = search_trl(label)
    for turn in turns:
        name = full_names.get(turn, turn)
        results.setdefault(name, []).append(measure_in_child(name, label, steps, prompts))

    medians = {}
    for name, rounds in results.items():
        finished = [figures for figures in rounds if figures]
        if len(finished) == len(rounds):
            medians[name] = {key: median(figures[key] for figures in finished) for key in COLUMNS if key in finished[0]}
    for name in results:
        cells = ["failed"]
        if name in medians:
            ratio = medians[name]["time/step_s"] / medians.get("orarl", medians[name])["time/step_s"]
            cells = [f"{ratio:.2f}", *(f"{medians[name][key]:.1f}" if key in medians[name] else "" for key in COLUMNS)]
        print(f"| {label} | `{name}` | {' | '.join(cells)} |", flush=True)
    return len(medians) == len(results)


def main() -> None:
    """Print the table or, in a child process, one trainer's figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(WORKS)[:3], help=", ".join(WORKS))
    parser.add_argument("--trainers", nargs="+", default=["orarl", "grpo", "sft", "trl"])
    parser.add_argument("--once", nargs="+", default=[], help="More trainers, for the first round alone.")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--prompts", type=int, help="The prompts of a step, in place of the work's.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        work = WORKS[arguments.works[0]]._replace(prompts=arguments.prompts)
        print("\n" + json.dumps(measure(arguments.trainers[0], work, arguments.steps)))
        return

    titles = ["Work", "Trainer", "Time over ours", *COLUMNS.values()]
    print(f"| {' | '.join(titles)} |")
    print("|---" * len(titles) + "|")
    turns = [*arguments.trainers, *arguments.once, *arguments.trainers * (arguments.rounds - 1)]
    worked = [
        print_work(label, turns, arguments.steps, arguments.prompts or WORKS[label].prompts)
        for label in arguments.works
    ]
    sys.exit(0 if all(worked) else 1)


if __name__ == "__main__":
    main()
