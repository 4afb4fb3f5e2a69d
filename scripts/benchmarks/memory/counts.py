"""Count the tensors that a step makes on a CPU beside the memory plan, and the balance of the ranks.

python scripts/benchmarks/memory/counts.py [cpu] [balance]

It needs no download, as the weights are random. on_gpu.py makes the counts of a GPU.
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
from jobs import Case, count_peaks, make_worker_config
from tally import Tally

from orarl.batch import make_batch
from orarl.runtime.process import prepare_process
from orarl.types import Prompt
from orarl.workers import placement
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

Table = Iterator[list[str]]  # the header, and then the rows

LORA = "model.lora_rank=16"
CPU_CASES = {
    "SmolLM2-135M": Case("smol_135m", 1000, 16),
    "SmolLM2-360M": Case("smol_360m", 200, 16),
    "Qwen3-0.6B, LoRA": Case("qwen3_0_6b", 200, 16, (LORA,)),
}


def count_on_cpu(config: WorkerConfig) -> list[float]:
    """Return the planned peak, the counted one, and that of the whole process."""
    worker = Worker(config)
    optimizer = worker.actor.optimizer
    with Tally("cpu").watching() as tally:
        for tensors in (worker.weights.masters, optimizer.exp_avg, optimizer.exp_avg_sq):
            for tensor in tensors.values():
                tally.track(tensor.untyped_storage())
        counted = count_peaks(worker, tally, config.workload.groups)
    return [max(worker.memory.peaks.values()), max(counted.values()), worker.end_step().peak_bytes]


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a child process, so that its peak memory is separate."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def cpu_table() -> Table:
    """Compare the plan with a real step on random weights."""
    yield ["Model", "Tokens", "Planned GB", "Its tensors", "The whole process"]
    for name, case in CPU_CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = in_a_process(make_worker_config, case, Path(folder), True)
            sizes = in_a_process(count_on_cpu, config)
        yield [name, f"{case.prompt_tokens:,} + {case.response_tokens}", *(f"{size / 1e9:.1f}" for size in sizes)]


def measure_imbalance(generator: np.random.Generator, groups: int, ranks: int) -> tuple[float, float]:
    """Return the busiest rank's tokens over the mean, with groups placed as they are sampled and as they are trained.

    Responses have 8 to 4,096 tokens, spread about a log-normal length that differs from group to group.
    """
    rows = 4
    prompt_lengths = generator.integers(100, 500, groups)
    typical_lengths = generator.normal(6, 1, (groups, 1))
    response_lengths = generator.lognormal(typical_lengths, 0.7, (groups, rows)).clip(8, 4096).astype(int)
    prompts = [Prompt(np.full(length, group)) for group, length in enumerate(prompt_lengths)]  # with no shared prefix
    sampling_ranks = placement.balance(prompt_lengths.tolist(), ranks)
    uids = [row // rows for row in range(rows * groups)]
    data = make_batch(
        uid=uids,
        prompt=[prompts[uid] for uid in uids],
        rank=[sampling_ranks[uid] for uid in uids],
        attention_mask=[np.ones(length) for length in response_lengths.flat],
    )
    training_ranks = placement.assign_rows(data, ranks)[::rows]

    group_tokens = prompt_lengths + response_lengths.sum(1)
    as_sampled = np.bincount(sampling_ranks, group_tokens)
    as_trained = np.bincount(training_ranks, group_tokens)
    return as_sampled.max() / as_sampled.mean(), as_trained.max() / as_trained.mean()


def balance_table() -> Table:
    """Show what placing the groups again after sampling gains."""
    yield ["Groups on 8 ranks", "The busiest over the mean, as sampled", "As trained: mean", "Worst of 100 steps"]
    generator = np.random.default_rng(0)
    for groups in (64, 32, 16):
        as_sampled, as_trained = np.transpose([measure_imbalance(generator, groups, ranks=8) for _ in range(100)])
        yield [str(groups), f"{as_sampled.mean():.2f}", f"{as_trained.mean():.2f}", f"{as_trained.max():.2f}"]


def print_table(table: Table) -> None:
    """Print a table in Markdown, each row as soon as it is known."""
    header = next(table)
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for cells in table:
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Print the tables that the command line names."""
    # `cpu` comes first, while this process is still small.
    tables = {"cpu": cpu_table, "balance": balance_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    wanted = parser.parse_args().tables
    for name in wanted:
        if name not in tables:
            parser.error(f"there is no table {name}")
    prepare_process()
    logging.getLogger("orarl").setLevel(logging.WARNING)
    for name, table in tables.items():
        if name in wanted:
            print_table(table())


if __name__ == "__main__":
    main()
