"""Whole OraRL steps of 8 samples a prompt, after one step of warm-up. MFU leaves out attention and the vision tower."""

import math
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import random_models
import torch

from orarl.config.loading import load_config
from orarl.process import release_memory
from orarl.trainer import build
from orarl.workers.group import LocalGroup
from orarl.workers.model.building import decoder_layers

MODELS = "qwen3", "qwen3_vl", "qwen3_5"
COLUMNS = "Model", "Work", "s/step", "Rollout", "Update", "Tokens/s", "MFU", "Of TFLOP/s", "Peak GiB", "Result"
TIME_SHARE = 1.5
STEPS = 3
DENSE_BFLOAT16 = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


def rows(kind: str, tiny: bool, folder: Path) -> Iterator[list[str]]:
    video = kind == "qwen3_vl"
    prompts, words, frames, new_tokens = (2, 32, 4, 8) if tiny else (8, 64 if video else 1024, 16, 64)
    model = random_models.save_model(folder / "model", kind, full=not tiny)
    release_memory()
    size = (64, 96) if tiny else (256, 480)
    records = random_models.write_records(folder, STEPS * prompts, words, frames * video, size)
    settings = [*random_models.settings(model, records), f"data.prompts_per_step={prompts}"]
    settings += [f"rollout.max_new_tokens={new_tokens}", "actor.micro_batch_tokens=4096", "actor.keep_prefill_tokens=0"]
    with build.stepping(load_config([*settings, f"trainer.steps={STEPS}"])) as step:
        timed = [step(number) for number in range(1, STEPS + 1)][1:]
        assert isinstance(step.context.workers, LocalGroup)
        weights = step.context.workers.worker.weights
        body = sum(p.numel() for layer in decoder_layers(weights.policy.model) for p in layer.parameters())
        head = weights.policy.model.get_output_embeddings().weight.numel()
        cuda = weights.policy.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if cuda else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        rate = top_rate(weights.policy.device, weights.dtype)

    def average(key: str) -> float:
        return mean(metrics[key] for metrics in timed)

    # What a step cannot do without: each prompt forward and back once, each sample forward, and kept rows both ways.
    seconds, length = average("time/step_s"), average("rollout/prompt_length_mean")
    sampled = 8 * prompts * average("rollout/length_mean")
    operations = 6 * body * prompts * length + (body + head) * (2 * sampled + 6 * average("actor/tokens"))
    sound = all(math.isfinite(metrics["actor/grad_norm"]) and metrics["actor/grad_norm"] > 0 for metrics in timed)
    yield [
        f"{kind}, {(body + head) / 1e6:,.1f}M",
        f"{prompts} {'clips' if video else 'texts'} of {length:.0f} + {new_tokens} tokens",
        *(f"{average(f'time/{part}_s'):.2f}" for part in ("step", "rollout", "update")),
        f"{(prompts * length + sampled) / seconds:.0f}",
        f"{operations / seconds / rate:.1%}",
        f"{rate / 1e12:.3g}",
        f"{peak / 2**30:.1f}",
        "ok" if sound else "FAILED: a gradient was 0 or not finite",
    ]


def top_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second: the maker's figure for a card that we know, else those of a large product."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if known := [rate for card, rate in DENSE_BFLOAT16.items() if card in name]:
        return known[0]
    side, times = 8192 if name else 1024, []
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
