"""Step time and peak memory on the XQuAD work, beside TRL's GRPOTrainer: same rows, model, precision and threads.

ORARL_DATA=... .venv/bin/python scripts/benchmarks/speed.py [--steps 3] [orarl grpo sft trl:4 trl:8 ...]

`trl:N` is TRL with micro-batches of N rows. Each trainer runs alone in a fresh process. Step 1 is warm-up.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LR = 4, 8, 16, 2e-5


def run_orarl(algorithm: str, rows: Path, steps: int, folder: str) -> list[dict[str, float]]:
    from orarl.config.loading import load_config
    from orarl.process import prepare_process
    from orarl.trainer.jobs import train

    prepare_process()
    settings = {
        "algorithm": algorithm,
        "model.path": MODEL,
        "model.dtype": "float32",
        "data.train_files": f"'{rows}'",
        "data.shuffle": False,
        "data.prompts_per_step": PROMPTS,
        "rollout.n": SAMPLES,
        "rollout.max_new_tokens": NEW_TOKENS,
        "actor.lr": LR,
        "trainer.steps": steps,
        "trainer.output_dir": folder,
    }
    return train(load_config([f"{key}={value}" for key, value in settings.items()])).history()


def run_trl(micro_batch: int, rows: Path, steps: int, folder: str) -> list[dict[str, float]]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from orarl.process import prepare_process
    from orarl.tasks.extractive_qa import token_f1, words

    prepare_process()  # the same allocator settings as ours
    marks = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def f1(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [token_f1(words(c[0]["content"]), words(a)) for c, a in zip(completions, answer, strict=True)]

    records = [json.loads(line) for line in rows.read_bytes().splitlines()]
    data = [{"prompt": [{"role": "user", "content": r["prompt"]}], "answer": r["answer"]} for r in records]
    arguments = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        beta=0.0,
        max_steps=steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(MODEL, f1, args=arguments, train_dataset=Dataset.from_list(data), callbacks=[Clock()]).train()
    return [{"time/step_s": end - start} for start, end in zip(marks[::2], marks[1::2], strict=True)]


def measure(name: str, steps: int) -> dict[str, float]:
    rows = Path(os.environ["ORARL_DATA"]) / "xquad" / "train.jsonl"
    with tempfile.TemporaryDirectory() as folder:
        trl = name.startswith("trl:")
        history = run_trl(int(name[4:]), rows, steps, folder) if trl else run_orarl(name, rows, steps, folder)
    keys = [key for key in ("time/step_s", "time/rollout_s", "time/update_s") if key in history[-1]]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {key: mean(step[key] for step in history[1:]) for key in keys} | {"peak_gib": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trainers", nargs="*", default=["orarl", "grpo", "sft", "trl:4"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print("\n" + json.dumps(measure(arguments.trainers[0], arguments.steps)))
        return
    print("| Trainer | s/step | Rollout | Update | Peak GiB |\n|---|---|---|---|---|")
    for name in arguments.trainers:
        command = [sys.executable, __file__, name, "--child", f"--steps={arguments.steps}"]
        result = json.loads(subprocess.check_output(command).splitlines()[-1])
        keys = ("time/step_s", "time/rollout_s", "time/update_s", "peak_gib")
        print(
            f"| {name} | " + " | ".join(f"{result[key]:.1f}" if key in result else "" for key in keys) + " |",
            flush=True,
        )


if __name__ == "__main__":
    main()
