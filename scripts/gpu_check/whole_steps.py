"""Whole steps of 8 samples a prompt, after one step of warm-up, with every memory setting left to the plan."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple
from unittest.mock import patch

import random_models
import torch

from orarl.runtime.heap import release_memory
from orarl.trainer.checkpointer import Checkpointer
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import Trainer

COLUMNS = "Model", "Trainer", "Work", "s/step", "Rollout", "Update", "Tokens/s", "MFU", "Peak GB", "Result"
USUAL_S = 75
STEPS, SAMPLES = 3, 8


class Work(NamedTuple):
    shape: str
    prompts: int
    words: int
    new_tokens: int
    frames: int = 0


MODELS = {
    "qwen3": Work("qwen3_4b", 8, 4000, 32),
    "qwen3_vl": Work("qwen3_vl_2b", 8, 64, 64, frames=16),
    "qwen3_5": Work("qwen3_5_2b", 8, 1024, 64),
}


def rows(kind: str, tiny: bool, folder: Path) -> Iterator[list[str]]:
    work = Work(kind, 2, 32, 8, MODELS[kind].frames // 4) if tiny else MODELS[kind]
    model = random_models.save_model(folder / "model", work.shape)
    release_memory()
    size = (64, 96) if tiny else (256, 480)
    records = random_models.write_records(folder, STEPS * work.prompts, work.words, work.frames, size, alike=False)
    settings = [*random_models.settings(model, records), f"data.prompts_per_step={work.prompts}"]
    settings += [f"rollout.max_new_tokens={work.new_tokens}", "data.max_prompt_tokens=8192", f"trainer.steps={STEPS}"]
    settings += ["workers=local", "rollout=transformers"]
    config = load_config([*settings, f"trainer.output_dir={folder}/run"])
    with patch.object(Checkpointer, "save"), Trainer(config) as ours:  # a checkpoint would take longer than the steps
        timed = [ours.step() for _ in range(STEPS)][1:]
        trainer = ours.workers.describe().partition(", in ")[2].partition(" and ")[0]

    def average(key: str) -> float:
        return mean(metrics[key] for metrics in timed)

    sound = all(math.isfinite(metrics["actor/grad_norm"]) and metrics["actor/grad_norm"] > 0 for metrics in timed)
    length = average("rollout/prompt_length_mean")
    what = f"{work.prompts} {'clips' if work.frames else 'texts'} of {length:.0f} + {work.new_tokens} tokens"
    yield [
        *(work.shape, f"ours, in {trainer}", what),
        *(f"{average(f'time/{part}_s'):.2f}" for part in ("step", "rollout", "update")),
        *(f"{average('perf/tokens_per_s'):.0f}", f"{average('perf/mfu'):.1%}", f"{average('perf/peak_gb'):.1f}"),
        "ok" if sound else "FAILED: a gradient was 0 or not finite",
    ]
    if kind == "qwen3":
        release_memory()
        yield [work.shape, "TRL", what, f"{trl_seconds(model, records, work):.2f}", "ok"]


def trl_seconds(model: Path, records: Path, work: Work) -> float:
    """Of its second step. It samples without vLLM, as we do here, and holds even its weights in bfloat16."""
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    gpu, ends = torch.cuda.is_available(), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [random_models.reward(text, "") for text in completions]

    arguments = GRPOConfig(
        output_dir=str(records.parent / "trl"),
        use_cpu=not gpu,
        bf16=gpu,
        model_init_kwargs={"dtype": "bfloat16" if gpu else "float32"},
        per_device_train_batch_size=4,
        gradient_accumulation_steps=work.prompts * SAMPLES // 4,
        steps_per_generation=work.prompts * SAMPLES // 8,  # half of a step's rows at a time, for their prefill's sake
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        beta=0.0,
        max_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([{"prompt": json.loads(line)["prompt"]} for line in records.read_bytes().splitlines()])
    trainer = GRPOTrainer(str(model), reward, args=arguments, train_dataset=data, callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return ends[1] - ends[0]
