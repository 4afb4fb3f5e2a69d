"""Step time and peak memory beside TRL's GRPOTrainer: the same rows, model, precision and threads.

ORARL_DATA=... .venv/bin/python scripts/benchmarks/speed.py [WORK ...] [--trainers orarl grpo sft trl:4 ...]

Each trainer runs alone in a fresh process. `trl` is TRL in the fastest setting that we found for the work, and
`trl:search` looks for that again; `trl:4`, `trl:4:vllm` or `trl:4:continuous` names one. `orarl@COMMIT` is ours as of
that commit, run by its own copy of this script. Of several steps the first is warm-up. With --rounds, the trainers take
turns so often, and each figure is the median.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median
from typing import Any

from commits import ROOT, checkout
from works import WORKS, Work

PARTS = "step", "rollout", "update", "products", "attention"  # by stage, and then by kind


def product_rate() -> float:
    """The best float32 FLOP/s that either library reaches on one of the model's larger layers."""
    import torch

    x, weight, best = torch.randn(1024, 576), torch.randn(1536, 576), 0.0
    products: list[Any] = [torch.nn.functional.linear]
    if torch.backends.mkldnn.is_available():
        products.append(lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    for product in products * 3:
        start = time.perf_counter()
        for _ in range(20):
            product(x, weight)
        best = max(best, 40 * len(x) * weight.numel() / (time.perf_counter() - start))
    return best


def measure(name: str, work: Work, steps: int) -> dict[str, float]:
    from orarl.runtime.process import prepare_process

    prepare_process()  # TRL gets our allocator settings too
    from trainers import run_orarl, run_trl

    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps(row) + "\n" for row in work.rows()[: max(1, steps) * work.prompts]))
        history = (run_trl if name.startswith("trl") else run_orarl)(name, work, rows, steps, f"{folder}/run")
    timed = history[1:] or history
    result = {key: mean(step[key] for step in timed) for key in timed[0] if key.startswith(("time/", "flops"))}
    return result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, "rate": product_rate()}


def in_a_process(name: str, work: str, steps: int, prompts: int) -> dict[str, float] | None:
    trainer, _, commit = name.partition("@")
    options = [work, "--child", f"--trainers={trainer}", f"--steps={steps}", f"--prompts={prompts}"]
    with checkout(commit) as root:
        if commit:
            shutil.copy(Path(__file__).with_name("works.py"), root / "scripts" / "benchmarks")
        command = [sys.executable, str(root / Path(__file__).resolve().relative_to(ROOT)), *options]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(root)})
    if done.returncode:
        print(f"{name} failed with code {done.returncode}: {done.stderr[-600:]}", file=sys.stderr, flush=True)
        return None
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith('{"')))


def fastest_trl(work: str) -> str:
    """The fastest way to sample the whole batch, and the fastest micro-batch for one prompt's update."""

    def seconds(name: str, stage: str, steps: int, prompts: int) -> float:
        result = in_a_process(name, work, steps, prompts)
        value = result[f"time/{stage}_s"] if result else float("inf")
        print(f"{work}, {name}: {stage} for {prompts} prompts in {value:.1f} s", file=sys.stderr, flush=True)
        return value

    mode = min(
        ("", ":vllm", ":continuous"), key=lambda mode: seconds(f"trl:2{mode}", "rollout", 0, WORKS[work].prompts)
    )
    return min((f"trl:{rows}{mode}" for rows in WORKS[work].micro_batches), key=lambda n: seconds(n, "update", 1, 1))


def row(work: str, name: str, result: dict[str, float], ours: float | None) -> str:
    keys = [*(f"time/{part}_s" for part in PARTS), "peak"]
    cells = [f"{result[key]:.1f}" if key in result else "" for key in keys]
    share = result.get("flops", 0) / result["time/step_s"] / result["rate"]
    ratio = f"{result['time/step_s'] / ours:.2f}" if ours else ""
    return f"| {' | '.join([work, f'`{name}`', ratio, *cells, f'{share:.0%}' if share else ''])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(WORKS)[:3], help=", ".join(WORKS))
    parser.add_argument("--trainers", nargs="+", default=["orarl", "grpo", "sft", "trl"])
    parser.add_argument("--once", nargs="+", default=[], help="more trainers, for the first round alone")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--prompts", type=int, help="per step, in place of the work's own")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        work = WORKS[arguments.works[0]]._replace(prompts=arguments.prompts)
        print("\n" + json.dumps(measure(arguments.trainers[0], work, arguments.steps)))
        return
    titles = ["Work", "Trainer", "Time over ours", *(f"{part.title()}, s" for part in PARTS), "Peak GiB", "Share"]
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    failed = False
    for label in arguments.works:
        turns = [*arguments.trainers, *arguments.once, *arguments.trainers * (arguments.rounds - 1)]
        named = {"trl": WORKS[label].trl} | ({"trl:search": fastest_trl(label)} if "trl:search" in turns else {})
        results: dict[str, list[Any]] = {}
        for name in (named.get(name, name) for name in turns):
            result = in_a_process(name, label, arguments.steps, arguments.prompts or WORKS[label].prompts)
            print(label, name, result, file=sys.stderr, flush=True)
            results.setdefault(name, []).append(result)
        medians = {
            name: {key: median(result[key] for result in own) for key in own[0]}
            for name, own in results.items()
            if all(own)
        }
        ours = medians.get("orarl", {}).get("time/step_s")
        for name in results:
            print(row(label, name, medians[name], ours) if name in medians else f"| {label} | {name} | failed |")
        failed |= len(medians) < len(results)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
