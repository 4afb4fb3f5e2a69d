"""Jobs in which every prompt and response has its greatest length, and one step of them on one rank."""

import gc
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tally import Tally

from orarl.batch import make_batch, with_columns
from orarl.runtime import atomic
from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from orarl.trainer.stages.update import with_totals
from orarl.types import Prompt
from orarl.workers.rollout.interface import Request
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "scripts" / "gpu_check"))


class Case(NamedTuple):
    """A job to count."""

    shape: str  # a key of `random_models.SHAPES`
    prompt_tokens: int
    response_tokens: int
    settings: tuple[str, ...] = ()
    layers: int | None = None  # replaces the model's number of layers


def make_worker_config(case: Case, folder: Path, weights: bool = False, zeros: bool = False) -> WorkerConfig:
    """Write the case's model and one record into `folder`, and return the config of its workers."""
    import random_models

    model = random_models.save_model(folder / "model", case.shape, weights=weights, layers=case.layers)
    if zeros:
        random_models.save_zero_weights(model)
    records = folder / "records.jsonl"
    atomic.write_lines(records, [{"prompt": "w1 " * (case.prompt_tokens - 2), "oracle": "w2"}])
    overrides = [
        *case.settings,
        *random_models.settings(model, records),
        f"rollout.max_new_tokens={case.response_tokens}",
        f"data.max_prompt_tokens={case.prompt_tokens}",
        "trainer.steps=100",
    ]
    with prepare_run(load_config(overrides)) as prepared:
        return prepared.worker_config()


def random_batch(*, groups: int, rows_per_group: int, prompt_tokens: int, response_tokens: int) -> Any:
    """Return a batch of random tokens, in which rows share nothing but their group's prompt."""
    generator = np.random.default_rng(0)
    prompts = [Prompt(generator.integers(6, 500, prompt_tokens)) for _ in range(groups)]
    uids = [row // rows_per_group for row in range(groups * rows_per_group)]
    ones = [[1] * response_tokens] * len(uids)
    data = make_batch(
        uid=uids,
        prompt=[prompts[uid] for uid in uids],
        responses=generator.integers(6, 500, (len(uids), response_tokens)).tolist(),
        attention_mask=ones,
        response_mask=ones,
    )
    return with_totals(with_columns(data, advantages=data.batch["response_mask"].float()))


def count_peaks(worker: Worker, tally: Tally, groups: int) -> dict[str, int]:
    """Run one step with this many groups, and return each phase's peak bytes. What vLLM holds cannot be counted."""
    workload = worker.config.workload
    data = random_batch(
        groups=groups,
        rows_per_group=workload.rows,
        prompt_tokens=workload.prompt_tokens,
        response_tokens=workload.response_tokens,
    )
    gc.collect()
    tally.take_peak()  # that of loading
    peaks = {"at rest": tally.take_peak()}
    if worker.memory.engine != "vllm":
        prompts = dict.fromkeys(data.non_tensor_batch["prompt"])
        requests = [Request(prompt, (sample,)) for prompt in prompts for sample in range(workload.samples)]
        worker.rollout.generate(requests, workload.response_tokens, for_update=True)
        peaks["sampling"] = tally.take_peak()
    worker.update(data, 1e-6)
    peaks["updating"] = tally.take_peak()
    return peaks
