"""The fast path against the padded one in float32. Log-probs differ by at most the figure, gradients by that share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

import random_models
import torch
import torch.distributed as dist
from isolation import failed
from torch import Tensor
from transformers import CONFIG_MAPPING
from verl import DataProto

from orarl.batch import with_columns
from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from orarl.trainer.stages.update import with_totals
from orarl.trainer.trainer import Trainer
from orarl.workers.backends.device import choose_device
from orarl.workers.collectives import join_on_loopback
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.rollout.interface import Request
from orarl.workers.weights.local import local_shard
from orarl.workers.worker import Worker

ALL_MODELS = "qwen3", "gemma3_text", "qwen3_vl", "qwen3_5", "qwen4_text", "gemma4_text", "lfm3"
MODELS = [kind for kind in ALL_MODELS if kind in CONFIG_MAPPING]  # an older transformers lacks the newest
COLUMNS = "Model", "Type", "Weights", "Log-probs", "Sampler's log-probs", "Worst gradient", "Its tensor", "Result"
USUAL_S = 50
NEW_TOKENS = 12
PADDED = "actor.share_prefix=false", "model.backend=reference"
# In bfloat16 the fast path may also be this many times further from float32 than the padded path is.
FLOOR = {"float32": 1e-3, "bfloat16": 0.02}
FACTOR = 3


class Outcome(NamedTuple):
    log_probs: Tensor
    gradients: dict[str, Tensor]


def rows(kind: str, tiny: bool, folder: Path) -> Iterator[list[str]]:
    model = random_models.save_model(folder / "model", kind)
    records = random_models.write_records(folder, 2, 80, 4 * (kind in random_models.VIDEO_MODELS), (64, 96))
    common = [*random_models.settings(model, records), "data.prompts_per_step=2", "rollout.n=4"]
    common += [f"rollout.max_new_tokens={NEW_TOKENS}", "rollout.temperature=0.7", "actor.importance_cap=0"]
    common += ["workers=local", "rollout=transformers"]

    def worker(dtype: str, *settings: str, sharded: bool = False) -> Worker:
        with prepare_run(load_config([*common, f"model.dtype={dtype}", *settings])) as prepared:
            return Worker(prepared.worker_config(), node_ranks=int(sharded))

    with Trainer(load_config([*common, "model.dtype=float32", *PADDED, f"trainer.output_dir={folder}/run"])) as trainer:
        data = trainer.score(trainer.rollout())
    signs = torch.linspace(-1, 2, len(data))[:, None]
    data = with_totals(with_columns(data, advantages=signs * data.batch["response_mask"]))
    padded = {dtype: update(worker(dtype, *PADDED), data) for dtype in FLOOR}

    for dtype, sharded in product(FLOOR, (False, True)):
        cells = [kind, dtype, "FSDP2, checkpointing" if sharded else "local, kept prefill"]
        try:
            with one_rank(sharded):
                own = f"model.backend={choose_device().type}"  # auto would hide a failure, by taking another
                fast = worker(dtype, own, f"actor.gradient_checkpointing={sharded}", sharded=sharded)
                sampler_gap = sample(fast, data)
                yield cells + compare(update(fast, data), padded["float32"], padded[dtype], sampler_gap, FLOOR[dtype])
        except Exception as error:
            yield [*cells, failed(error)]


@contextmanager
def one_rank(wanted: bool) -> Iterator[None]:
    if wanted:
        join_on_loopback(dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        if wanted:
            dist.destroy_process_group()


def sample(worker: Worker, data: DataProto) -> float:
    """The largest gap between the log-probs of new samples and the actor's own of them. The prefill is kept."""
    requests = [Request(prompt, (row,)) for row, prompt in enumerate(data.non_tensor_batch["prompt"])]
    done = worker.rollout.generate(requests, NEW_TOKENS, for_update=True)
    groups = [ResponseGroup(request.prompt, [reply.ids]) for request, reply in zip(requests, done, strict=True)]
    with torch.no_grad():
        again = worker.weights.policy.score(groups, worker.distribution).log_probs.cpu()
    worker.weights.release()
    return (again - torch.tensor([value for reply in done for value in reply.log_probs])).abs().max().item()


def update(worker: Worker, data: DataProto) -> Outcome:
    log_probs = worker.actor.log_probs(data).log_probs
    worker.actor.backward(data)
    gradients = {}
    for name in worker.weights.trainable:
        gradient = worker.weights.gradient(name)
        if gradient is not None:
            gradients[name] = local_shard(gradient).float().cpu()
    return Outcome(log_probs, gradients)


def compare(fast: Outcome, truth: Outcome, padded: Outcome, sampler_gap: float, floor: float) -> list[str]:
    """`padded` is the padded path in the fast one's type, which shows how much of a gap is rounding."""

    def gaps(outcome: Outcome) -> dict[str, float]:
        found = {"log-probs": (outcome.log_probs - truth.log_probs).abs().max().item()}
        for name, true in truth.gradients.items():
            found[name] = ((outcome.gradients.get(name, 0 * true) - true).norm() / true.norm().clamp(min=1e-12)).item()
        return found

    ours, limits = gaps(fast), {name: floor + FACTOR * gap for name, gap in gaps(padded).items()}
    ours["the sampler's log-probs"], limits["the sampler's log-probs"] = sampler_gap, limits["log-probs"]
    over = [name for name, gap in ours.items() if not (math.isfinite(gap) and gap <= limits[name])]
    worst = max(truth.gradients, key=ours.__getitem__)
    verdict = f"FAILED: {len(over)} over their limits, such as {over[0]}" if over else "ok"
    figures = [f"{gap:.1e}" for gap in (ours["log-probs"], sampler_gap, ours[worst])]
    return [*figures, worst.rpartition("model.")[2], verdict]
