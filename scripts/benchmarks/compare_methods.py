"""F1 of five methods on examples/xquad.yaml, 20 steps each, over three seeds.

ORARL_DATA=... .venv/bin/python scripts/benchmarks/compare_methods.py FOLDER

Finished runs are not repeated, so it can be stopped and started again.
"""

import shutil
import sys
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from orarl.config.loading import load_config
from orarl.process import prepare_process
from orarl.trainer.build import train
from orarl.trainer.run_folder import RunFolder

RECIPE = Path(__file__).resolve().parents[2] / "examples" / "xquad.yaml"
SEEDS, STEPS = (1, 2, 3), 20
METHODS = {  # each a list of phases, which share the steps equally
    "orarl": [["algorithm=orarl"]],
    "orarl, no MaxEnt": [["algorithm=orarl", "maxent.enabled=false"]],
    "grpo": [["algorithm=grpo"]],
    "sft": [["algorithm=sft"]],
    "sft, then orarl": [["algorithm=sft", "data.val_files=null"], ["algorithm=orarl"]],
}


def run(phases: list[list[str]], seed: int, folder: Path) -> list[dict[str, Any]]:
    """The logged steps of all phases. Each phase starts from the last one's model, and draws with a seed of its own."""
    runs = [RunFolder(folder / str(number)) for number in range(len(phases))]
    if not (folder / "done").exists():
        start: list[str] = []
        for number, (overrides, phase) in enumerate(zip(phases, runs, strict=True)):
            shared = [f"trainer.seed={seed + 100 * number}", f"trainer.steps={STEPS // len(phases)}"]
            shared += [f"trainer.output_dir='{phase.path}'", "validation.before_training=false"]
            train(load_config([*overrides, *shared, *start], recipe=RECIPE))
            start = [f"model.path='{phase.path / 'model'}'"]
        (folder / "done").touch()
        for phase in runs:  # 2 GB a run
            shutil.rmtree(phase.path / "checkpoints")
            shutil.rmtree(phase.path / "model")
    return [row for phase in runs for row in phase.history()]


def main() -> None:
    prepare_process()
    histories: dict[str, list[Any]] = {name: [] for name in METHODS}
    for seed in SEEDS:
        for name, phases in METHODS.items():
            folder = Path(sys.argv[1]) / f"{name.replace(',', '').replace(' ', '_')}-{seed}"
            histories[name].append(run(phases, seed, folder))
    print("| Method | F1, mean | Standard deviation | By seed | Training seconds |\n|---|---|---|---|---|")
    for name, runs in histories.items():
        scores = [history[-1]["val/score"] for history in runs]
        seconds = mean(sum(row["time/step_s"] for row in history) for history in runs)
        each = ", ".join(f"{score:.3f}" for score in scores)
        print(f"| {name} | {mean(scores):.3f} | {stdev(scores):.3f} | {each} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
