"""Jobs whose every prompt and reply is as long as it may be, and one step of them on one rank."""

import gc
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tally import Tally

from orarl.batch import make_batch, with_columns
from orarl.config.loading import load_config
from orarl.runtime import atomic
from orarl.trainer import build
from orarl.trainer.stages.update import with_totals
from orarl.types import Prompt
from orarl.workers.rollout.interface import Request
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "scripts" / "gpu_check"))


class Case(NamedTuple):
    """A model of `random_models.SHAPES`, the tokens of a prompt and a reply, and further settings."""

    shape: str
    prompt: int
    reply: int
    settings: tuple[str, ...] = ()
    recipe: Path | None = None
    layers: int | None = None  # in place of the model's own


def setup_of(case: Case, folder: Path, weights: bool = False) -> WorkerConfig:
    import random_models

    model = random_models.save_model(folder / "model", case.shape, weights=weights, layers=case.layers)
    atomic.write_lines(folder / "records.jsonl", [{"prompt": "w1 " * (case.prompt - 2), "oracle": "w2"}])
    own = [f"rollout.max_new_tokens={case.reply}", f"data.max_prompt_tokens={case.prompt}", "trainer.steps=1"]
    config = load_config(
        [*case.settings, *random_models.settings(model, folder / "records.jsonl"), *own], recipe=case.recipe
    )
    with build.planned(config) as plan:
        return build.worker_setup(plan.config, plan.step.context.files, plan.training.examples, {}, plan.step)


def rows_of(groups: int, prompt: int, rows: int, reply: int) -> Any:
    """No two have anything in common but their prompt."""
    generator, count = np.random.default_rng(0), groups * rows
    prompts = [Prompt(generator.integers(6, 500, prompt)) for _ in range(groups)]
    ones = [[1] * reply] * count
    data = make_batch(
        uid=[row // rows for row in range(count)],
        prompt=[own for own in prompts for _ in range(rows)],
        responses=generator.integers(6, 500, (count, reply)).tolist(),
        attention_mask=ones,
        response_mask=ones,
    )
    return with_totals(with_columns(data, advantages=data.batch["response_mask"].float()))


def peaks(worker: Worker, tally: Tally, groups: int) -> dict[str, int]:
    """Of each phase of a step with so many groups. What vLLM holds cannot be counted."""
    load = worker.config.load
    data = rows_of(groups, load.prompt, load.rows, load.reply)
    gc.collect()
    tally.take_peak()
    found = {"at rest": tally.take_peak()}
    if worker.config.rollout.name != "vllm":
        prompts = dict.fromkeys(data.non_tensor_batch["prompt"])
        requests = [Request(prompt, (n,)) for prompt in prompts for n in range(load.samples)]
        worker.replier.generate(requests, load.reply, for_update=True)
        found["sampling"] = tally.take_peak()
    worker.actor.update(data, 1e-6)
    return found | {"updating": tally.take_peak()}
