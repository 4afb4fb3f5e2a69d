"""Short runs of what a GPU adds. The gap is between the sampler's log-probs and the actor's, after updates."""

import importlib.util
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import random_models
import torch

from orarl.trainer.checkpointer import Checkpointer
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import Trainer

COLUMNS = "Check", "Run", "Engine", "Log-prob gap", "Rollout, s", "Result"
USUAL_S = 45
STEPS = 3
NEW_TOKENS = 300  # so that a graph is captured again as its cache grows
MAX_GAP = 0.05
OURS = ("rollout=transformers", "workers=local")
LORA = ("model.lora_rank=8", "actor.lr=1e-3")
VLLM = ("rollout=vllm", "rollout.gpu_memory_utilization=0.3")
MODELS: dict[str, dict[str, tuple[str, ...]]] = {
    "graphs": {"all weights": OURS, "LoRA": (*OURS, *LORA)},
    "float16": {"all weights": (*OURS, "model.dtype=float16")},
    "vllm": {"all weights": (*VLLM, "workers=local"), "LoRA, in the same process": (*VLLM, "workers=local", *LORA)},
    "cards": {"LoRA on two cards": ("rollout=transformers", "workers.world_size=2", *LORA)},
}


def rows(name: str, tiny: bool, folder: Path) -> Iterator[list[str]]:
    """Yield a row for each run of one check."""
    reason = _reason_to_skip(name)
    if reason:
        yield [name, f"skipped: {reason}"]
        return
    model = random_models.save_model(folder / "model", "qwen3" if tiny else "qwen3_0_6b")
    records = random_models.write_records(folder, 4 * STEPS, 80, 0, (0, 0))
    common = [*random_models.settings(model, records), "data.prompts_per_step=4", "actor.lr=1e-5"]
    common += [f"rollout.max_new_tokens={16 if tiny else NEW_TOKENS}", f"trainer.steps={STEPS}"]
    for index, (title, settings) in enumerate(MODELS[name].items()):
        config = load_config([*common, *settings, f"trainer.output_dir={folder}/run{index}"])
        # Compiling is left to the other tables.
        with torch.compiler.set_stance("force_eager"), patch.object(Checkpointer, "save"), Trainer(config) as trainer:
            steps = [trainer.step() for _ in range(STEPS)]
            engine = trainer.workers.describe_engine()
        gap = max(metrics["rollout/logprob_gap"] for metrics in steps)
        seconds = mean(metrics["time/rollout_s"] for metrics in steps[1:])
        yield [name, title, engine, f"{gap:.1e}", f"{seconds:.2f}", _verdict(name, engine, gap, steps)]


def _reason_to_skip(name: str) -> str | None:
    if name != "float16" and not torch.cuda.is_available():
        return "it needs a GPU"
    if name == "vllm" and importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed"
    if name == "cards" and torch.cuda.device_count() < 2:
        return "it needs two cards"
    return None


def _verdict(name: str, engine: str, gap: float, steps: list[dict[str, Any]]) -> str:
    if name == "graphs" and "graphs" not in engine:
        return "FAILED: the graph did not pass its check"
    if not gap <= MAX_GAP:
        return f"FAILED: the gap is over {MAX_GAP}"
    if not all(0 < metrics["actor/grad_norm"] < math.inf for metrics in steps):
        return "FAILED: a gradient was 0 or not finite"
    return "ok"
