"""Measure how much of the time 64 sampling ranks are busy, with an engine that only waits.

python scripts/benchmarks/busy_samplers.py

The controller's scheduling is the real one. A rank waits a fixed time for each decode step of its longest request, as
a GPU roughly does, and the update takes a tenth as long as a response at the limit. Lengths are log-normal.
"""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from orarl.data.bag import ShuffleBag
from orarl.trainer.async_rollout import AsyncRollout, Group
from orarl.trainer.prompt_loader import PromptLoader
from orarl.types import Example, Prompt, Record
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Completion, Request

RANKS = 64
PROMPTS_PER_STEP = 128
SAMPLES = 8
MEDIAN_TOKENS = 200
MAX_TOKENS = 2048
SECONDS_PER_TOKEN = 0.004
UPDATE_S = 0.1 * MAX_TOKENS * SECONDS_PER_TOKEN
TIMED_STEPS = 4


def length_of(request: Request) -> int:
    """Return a response's whole length, which its first seed decides. One in a hundred reaches the limit."""
    generator = np.random.default_rng(request.seed[:4])
    return 1 + int(MEDIAN_TOKENS * generator.lognormal(sigma=1))


class WaitingRanks(WorkerGroup):
    """Ranks that write zeros, and count the seconds for which each has a request."""

    world_size = RANKS

    def __init__(self, waits: bool) -> None:
        self.waits = waits
        self.busy_s = 0.0

    def send_weights(self, samplers: WorkerGroup) -> None:
        pass

    def load_media(self, prompts: Sequence[Prompt], ranks: Sequence[int]) -> dict[Any, str]:
        return {}

    def generate(self, requests: Sequence[Request], ranks: Sequence[int], max_new_tokens: int, **options: Any) -> Any:
        start = time.perf_counter()
        steps_by_rank = [0] * RANKS
        for index, (request, rank) in enumerate(zip(requests, ranks, strict=True)):
            remaining = length_of(request) - len(request.response_ids)
            count = min(remaining, request.max_new_tokens or max_new_tokens)
            steps_by_rank[rank] = max(steps_by_rank[rank], count)
            options["on_completion"](index, Completion([0] * count, [0.0] * count, count < remaining, mask=[1] * count))
        if self.waits:
            time.sleep(max(0, start + max(steps_by_rank) * SECONDS_PER_TOKEN - time.perf_counter()))
        self.busy_s += sum(steps_by_rank) * SECONDS_PER_TOKEN


def measure(max_staleness: int) -> tuple[float, float]:
    """Return the seconds of a step, and the share of them in which a sampling rank is busy, once both are steady."""
    examples = [Example(Record("", str(index), "", ""), Prompt(np.array([index]))) for index in range(1000)]
    sampler = ShuffleBag([range(len(examples))], seed=0)
    loader = PromptLoader(
        examples,
        sampler,
        prompts_per_step=PROMPTS_PER_STEP,
        samples_per_prompt=SAMPLES,
        max_new_tokens=MAX_TOKENS,
        seed=0,
    )
    files: Any = SimpleNamespace(context=2 * MAX_TOKENS)
    rollout = AsyncRollout(loader, max_staleness, files, stop=())
    actors = WaitingRanks(waits=False)
    samplers = WaitingRanks(waits=False)

    def take_step(step: int) -> None:
        due = [
            Group(loader.group_uid(step, draw), loader.requests(step, draw, example.prompt, example), rank=0)
            for draw, example in enumerate(loader.next_examples(step))
        ]
        rollout.generate(step, due, actors, samplers, looks_ahead=True, on_finished=lambda *_: None)
        time.sleep(UPDATE_S if samplers.waits else 0)
        rollout.end_step(step)

    warm_up_steps = 2 * max_staleness
    for step in range(1, warm_up_steps + 1):
        take_step(step)
    samplers = WaitingRanks(waits=True)
    start = time.perf_counter()
    for step in range(TIMED_STEPS):
        take_step(warm_up_steps + 1 + step)
    seconds = time.perf_counter() - start
    return seconds / TIMED_STEPS, samplers.busy_s / RANKS / seconds


def main() -> None:
    """Print a row for each staleness."""
    print("| `rollout.max_staleness` | Seconds a step | Samplers busy |\n|---|---|---|")
    for max_staleness in (1, 2, 4, 8):
        seconds, busy = measure(max_staleness)
        print(f"| {max_staleness} | {seconds:.2f} | {busy:.0%} |", flush=True)


if __name__ == "__main__":
    main()
