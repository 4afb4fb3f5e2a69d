"""Measure the scores, time and memory of the runs that the manual tells a new user to make.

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

from orarl import Run
from orarl.trainer.run.folder import RunFolder

TICKETS = "data.train_files=examples/tickets.csv data.val_files=examples/tickets_val.csv data.task=classification"
# Unlike `algorithm=sft`, this keeps the records without a log, and so validates on the same ones as `auto`.
ONLY_SFT = "algorithm=grpo trainer.sft_steps=100000 trainer.sft_lr=6e-5 data.prompts_per_step=16"
RUNS = {
    "between": "examples/between.yaml",
    "timelines": "",
    "tickets": TICKETS,
    "xquad": "examples/xquad.yaml",
    "xquad-float32": "examples/xquad.yaml model.dtype=float32",
    "xquad-stale": "examples/xquad.yaml rollout.max_staleness=2",
    "tools": "examples/linear_algebra.yaml",
    "tools-sft": "examples/linear_algebra.yaml algorithm=sft",
    "agent": "examples/directory.yaml",
    "agent-sft": f"examples/directory.yaml {ONLY_SFT}",
    "video": "examples/video.yaml",
}
COLUMNS = ("Run", "Steps", "Score before", "Score after", "Minutes", "Peak GB")


def measure_run(name: str, folder: Path) -> list[str]:
    """Train one of `RUNS` in a process of its own, and return its cells of the table."""
    command = [sys.executable, "-m", "orarl.main", *RUNS[name].split(), f"trainer.output_dir={folder}"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)  # unlike `process.wait`, this also gives the peak memory
    if status != 0:
        sys.exit(f"The run {name} failed.")
    minutes = (time.perf_counter() - start) / 60
    peak_gb = usage.ru_maxrss * 1024 / 1e9

    history = RunFolder(folder).history()
    return [
        f"`{name}`",
        str(history[-1]["step"]),
        f"{history[0]['val/score']:.2f}",
        f"{Run(folder).score:.2f}",
        f"{minutes:.1f}",
        f"{peak_gb:.1f}",
    ]


def main() -> None:
    """Print a table with a row for each run that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--folder", type=Path, help="A new folder in which to keep the runs.")
    arguments = parser.parse_args()

    print(f"| {' | '.join(COLUMNS)} |")
    print("|---" * len(COLUMNS) + "|")
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as temporary_folder:
            run_folder = Path(arguments.folder or temporary_folder, name).absolute()
            cells = measure_run(name, run_folder)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
