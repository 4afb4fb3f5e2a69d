"""The runs that the manual tells a new user to make: their scores, time and memory.

python scripts/benchmarks/first_runs.py RUN [RUN ...] [--folder FOLDER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commits import ROOT

from orarl.trainer.run.folder import RunFolder

TICKETS = "data.train_files=examples/tickets.csv data.val_files=examples/tickets_val.csv data.task=classification"
RECIPE = "--config-dir examples --config-name"
RUNS = {
    "default": "",
    "default-auto": "algorithm=auto",
    "default-grpo": "algorithm=grpo",
    "tickets": TICKETS,
    "tickets-auto": f"{TICKETS} algorithm=auto trainer.steps=24",
    "maze": f"{RECIPE} maze",
    "maze-sft": f"{RECIPE} maze algorithm=sft",
    "maze-orarl": f"{RECIPE} maze algorithm=orarl",
    "tools": f"{RECIPE} linear_algebra",
    "tools-sft": f"{RECIPE} linear_algebra algorithm=sft",
    "tools-grpo": f"{RECIPE} linear_algebra algorithm=grpo",
    "video": f"{RECIPE} video",
}


def cells(name: str, folder: Path) -> list[str]:
    command = [sys.executable, "-m", "orarl.main", *RUNS[name].split(), f"trainer.output_dir={folder}"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"The run {name} failed.")
    minutes = (time.perf_counter() - start) / 60
    history = RunFolder(folder).history()
    scores = [f"{step['val/score']:.2f}" for step in (history[0], history[-1])]
    return [f"`{name}`", str(history[-1]["step"]), *scores, f"{minutes:.1f}", f"{usage.ru_maxrss * 1024 / 1e9:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the runs")
    arguments = parser.parse_args()
    print("| Run | Steps | Score before | Score after | Minutes | Peak GB |\n" + "|---" * 6 + "|")
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {' | '.join(cells(name, Path(arguments.folder or scratch, name).absolute()))} |", flush=True)


if __name__ == "__main__":
    main()
