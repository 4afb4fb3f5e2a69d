"""Counts, not times: the memory plan beside the tensors that a step makes, the kernels of a pass, and ranks' balance.

python scripts/benchmarks/memory/counts.py [gpu] [cpu] [kernels] [balance]

It needs no GPU and no download. `gpu` and `kernels` run on the meta device, and `cpu` on random weights.
"""

import argparse
import logging
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from jobs import ROOT, Case, peaks, rows_of, setup_of
from tally import Tally

from orarl.batch import make_batch
from orarl.runtime.process import prepare_process
from orarl.types import Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.memory.estimate import VLLM_ASLEEP_BYTES
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

LORA, NF4 = "model.lora_rank=16", "model.quantize=nf4"


def on_card(size: int, *settings: str) -> tuple[str, ...]:
    return *settings, f"memory.device_gb={size}", "model.dtype=bfloat16"


def paper(name: str) -> dict[str, Any]:
    return {
        "settings": on_card(80, "workers.world_size=8", "data.group_by_task=false"),
        "recipe": ROOT / "examples" / f"{name}.yaml",
    }


ON_GPU = {
    "Qwen3-4B, full training": Case("qwen3_4b", 4000, 512, on_card(80)),
    "Qwen3-4B, full training, vLLM": Case("qwen3_4b", 4000, 512, on_card(80, "rollout=vllm")),
    "Qwen3-4B, LoRA": Case("qwen3_4b", 4000, 512, on_card(24, LORA)),
    "Qwen3-4B, LoRA and `nf4`": Case("qwen3_4b", 4000, 512, on_card(8, LORA, NF4)),
    "`paper_4b`, 8 ranks": Case("qwen3_5_4b", 16384, 4096, **paper("paper_4b")),
    "`paper_9b`, 8 ranks": Case("qwen3_5_9b", 24576, 4096, **paper("paper_9b")),
}
ON_CPU = {
    "SmolLM2-135M": Case("smol_135m", 1000, 16),
    "SmolLM2-360M": Case("smol_360m", 200, 16),
    "Qwen3-0.6B, LoRA": Case("qwen3_0_6b", 200, 16, (LORA,)),
}


def on_gpu(case: Case) -> list[str]:
    from hollow import hollow_gpu

    with tempfile.TemporaryDirectory() as folder:
        setup = setup_of(case, Path(folder))
        ranks = setup.workers.world_size or 0
        with hollow_gpu(ranks) as tally:
            worker = Worker(setup, ranks)
            counted = peaks(worker, tally, 2 if ranks else setup.load.groups)  # a third pass would be like the second
    plan, beside = worker.memory, VLLM_ASLEEP_BYTES * (setup.rollout.name == "vllm")
    cells = [
        f"{(size - beside) / 1e9:.1f}" + (f" / {counted[phase] / 1e9:.1f}" if phase in counted else "")
        for phase, size in plan.peaks.items()
    ]
    held = ["checkpointing"] * plan.estimate.checkpointing + ["offloading"] * plan.estimate.offload
    return [f"{setup.memory.device_gb:g}", *cells, ", ".join([f"{plan.micro_batch_tokens:,} tokens", *held])]


def on_cpu(setup: WorkerConfig) -> list[float]:
    worker = Worker(setup)
    with Tally("cpu").watching() as tally:
        for held in (worker.weights.masters, worker.actor.optimizer.exp_avg, worker.actor.optimizer.exp_avg_sq):
            for tensor in held.values():
                tally.note(tensor.untyped_storage())
        counted = max(peaks(worker, tally, setup.load.groups).values())
    return [max(worker.memory.peaks.values()), counted, worker.end_step().peak_bytes]


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def gpu() -> Iterator[list[str]]:
    yield ["Job: planned / counted GB", "Card", "At rest", "Sampling", "Updating", "Passes"]
    for name, case in ON_GPU.items():
        yield [name, *on_gpu(case)]


def cpu() -> Iterator[list[str]]:
    yield ["Model", "Tokens", "Planned GB", "Its tensors", "The whole process"]
    for name, case in ON_CPU.items():
        with tempfile.TemporaryDirectory() as folder:
            sizes = in_a_process(on_cpu, in_a_process(setup_of, case, Path(folder), True))
        yield [name, f"{case.prompt:,} + {case.reply}", *(f"{size / 1e9:.1f}" for size in sizes)]


def kernels_of(shape: str) -> list[int]:
    """In passes of 2,048 tokens of prompts and 1,024 of replies."""
    from hollow import hollow_gpu

    with tempfile.TemporaryDirectory() as folder:
        setup = setup_of(Case(shape, 2048, 512, on_card(80), layers=4), Path(folder))
        with hollow_gpu() as tally:
            worker, counts = Worker(setup), []
            for groups, rows in ((1, 2), (4, 4), (16, 8)):
                worker.weights.clear_gradients()
                before = tally.kernels
                worker.actor.backward(rows_of(groups, 2048 // groups, rows, 1024 // groups // rows))
                counts.append(tally.kernels - before)
    return counts


def kernels() -> Iterator[list[str]]:
    yield ["Kernels of a pass through 4 layers", "1 prompt of 2 rows", "4 of 4", "16 of 8"]
    for name, shape in (("Qwen3-4B", "qwen3_4b"), ("Qwen3.5-4B", "qwen3_5_4b")):
        yield [name, *map(str, kernels_of(shape))]


def balance() -> Iterator[list[str]]:
    """Replies of 8 to 4,096 tokens, about a log-normal length that each group has of its own."""
    yield ["Groups on 8 ranks", "The busiest over the mean, as sampled", "As trained: mean", "Worst of 100 steps"]
    workers, generator = WorkerGroup(), np.random.default_rng(0)
    workers.world_size = 8
    for groups in (64, 32, 16):
        ratios = []
        for _ in range(100):
            prompts = generator.integers(100, 500, groups)
            lengths = (
                generator.lognormal(generator.normal(6, 1, (groups, 1)), 0.7, (groups, 4)).clip(8, 4096).astype(int)
            )
            sampled = np.repeat(workers.assign(prompts.tolist()), 4)
            data = make_batch(
                uid=[row // 4 for row in range(4 * groups)],
                prompt=[prompt for n in prompts for prompt in [Prompt(np.zeros(n))] * 4],
                rank=sampled.tolist(),
                attention_mask=[np.ones(n) for n in lengths.flat],
            )
            loads = (np.bincount(ranks[::4], prompts + lengths.sum(1)) for ranks in (sampled, workers.balanced(data)))
            ratios.append([load.max() / load.mean() for load in loads])
        yield [str(groups), *(f"{ratio:.2f}" for ratio in (*np.mean(ratios, 0), np.max(ratios, 0)[1]))]


def main() -> None:
    tables = {table.__name__: table for table in (cpu, gpu, kernels, balance)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    names = parser.parse_args().tables
    if unknown := set(names) - tables.keys():
        parser.error(f"there is no table {unknown.pop()}")
    prepare_process()
    logging.getLogger("orarl").setLevel(logging.WARNING)
    for name in (name for name in tables if name in names):  # `cpu` first, while this process is still small
        for number, cells in enumerate(tables[name]()):
            print(
                "\n" * (not number) + f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * (not number),
                flush=True,
            )


if __name__ == "__main__":
    main()
