"""Take one step of Qwen3-4B's shape on a simulated card, and count its memory, its launches and its waits.

python scripts/benchmarks/memory/on_gpu.py lora|full [key=value ...]

Every prompt has 1,000 tokens and every response 512, which is the plan's worst case. No setting for the hardware is
given, and every visible card is used. The card must provide the module `simulated_gpu`, which does the counting.
"""

import argparse
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import simulated_gpu
import torch
import torch.distributed as dist
from jobs import Case, make_worker_config, random_batch

from orarl.runtime.process import prepare_process
from orarl.workers.collectives import join_on_loopback
from orarl.workers.rollout.interface import Request
from orarl.workers.rollout.vllm_engine import VllmEngine
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

PROMPT_TOKENS = 1000
RESPONSE_TOKENS = 512
STEADY_TOKENS = (16, 48)  # The launches between these lengths are those of steps without a capture.
METHODS = {"lora": ("model.lora_rank=16",), "full": ()}


def count_rollout(worker: Worker, data: Any, new_tokens: int) -> int:
    """Sample for the batch's prompts, and return the launches. A hollow card never draws the EOS token."""
    prompts = dict.fromkeys(data.non_tensor_batch["prompt"])
    requests = [Request(prompt, (sample,)) for prompt in prompts for sample in range(worker.config.workload.samples)]
    worker.prefills.clear()
    before = simulated_gpu.counts()["launches"]
    worker.rollout.generate(requests, new_tokens, for_update=True)
    return simulated_gpu.counts()["launches"] - before


def count_step(worker: Worker, ranks: int) -> dict[str, Any]:
    """Return what one rank's step takes."""
    workload = worker.config.workload
    data = random_batch(
        groups=workload.groups // ranks,
        rows_per_group=workload.rows,
        prompt_tokens=workload.prompt_tokens,
        response_tokens=workload.response_tokens,
    )
    engine = worker.rollout.engine
    counts: dict[str, Any] = {"engine": str(engine), "dtype": worker.compute_dtype()}
    planned = worker.memory.peaks
    torch.cuda.reset_peak_memory_stats()
    if isinstance(engine, VllmEngine):  # It takes the share that it is given, so only the update can differ.
        del planned["sampling"]
    else:
        few, more = STEADY_TOKENS
        short, longer, whole = (count_rollout(worker, data, tokens) for tokens in (few, more, RESPONSE_TOKENS))
        counts["launches_per_token"] = round((longer - short) / (more - few))
        counts["with_captures"] = round((whole - short) / (RESPONSE_TOKENS - few))

    waits_before = simulated_gpu.counts()["waits"]
    worker.update(data, 1e-6)
    counts["waits_per_update"] = simulated_gpu.counts()["waits"] - waits_before
    worker.flops.note_peak(engine.released_bytes)
    counts["planned_gb"] = round(max(planned.values()) / 1e9, 1)
    counts["allocated_gb"] = round(worker.flops.peak_bytes / 1e9, 1)
    return counts


def run_rank(rank: int, ranks: int, config: WorkerConfig, folder: str, as_json: bool) -> None:
    """Build one rank and count its step. The first rank prints."""
    prepare_process()
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))  # as Ray would, for vLLM
        torch.cuda.set_device(rank)
        join_on_loopback(dist.FileStore(f"{folder}/store", ranks), rank, ranks)
    worker = Worker(config, node_ranks=ranks if ranks > 1 else 0)
    counts = count_step(worker, ranks)
    if rank == 0:
        print(worker.memory)
        print(json.dumps(counts, indent=None if as_json else 1), flush=True)


def main() -> None:
    """Count the job that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--layers", type=int, help="Cut the model to this many layers.")
    parser.add_argument("--json", action="store_true", help="Print the counts in one line.")
    arguments = parser.parse_intermixed_args()
    prepare_process()
    logging.getLogger("orarl").setLevel(logging.WARNING)

    settings = (*METHODS[arguments.method], *arguments.settings)
    case = Case("qwen3_4b", PROMPT_TOKENS, RESPONSE_TOKENS, settings, arguments.layers)
    ranks = torch.cuda.device_count()
    with tempfile.TemporaryDirectory() as folder:
        config = make_worker_config(case, Path(folder), zeros=True)
        if ranks == 1:
            run_rank(0, 1, config, folder, arguments.json)
        else:
            torch.multiprocessing.spawn(run_rank, (ranks, config, folder, arguments.json), ranks)


if __name__ == "__main__":
    main()
