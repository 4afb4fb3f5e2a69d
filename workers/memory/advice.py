"""Tell a user whose job cannot fit the smallest change with which it would."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from orarl.errors import InputError
from orarl.workers.memory.estimate import FrozenShape, Job
from orarl.workers.memory.plan import (
    ASSUMED_NODE_RANKS,
    CONFIG_KEYS,
    USABLE_SHARE,
    Choices,
    Hardware,
    fastest_plan,
    min_peak,
)
from orarl.workers.memory.shape import ModelShape

SUGGESTED_WORLD_SIZES = (2, 4, 8, 16, 32, 64)
SUGGESTED_LORA_RANK = 16


class _Change(NamedTuple):
    """Overrides that a user could add, and the job that they would make."""

    overrides: list[str]
    job: Job
    choices: Choices


def does_not_fit_error(job: Job, hardware: Hardware, given: Choices) -> InputError:
    """Return the error for a job that has no plan. It names a change for these devices, and one with more of them."""
    remedies = []
    for overrides in (_fit_on_same_devices(job, hardware, given), _fit_on_more_ranks(job, hardware, given)):
        if overrides:
            remedies.append(" ".join(overrides))
    advice = (
        f"It would fit with {', or with '.join(remedies)}" if remedies else "Use a smaller model or shorter records"
    )
    needed = min_peak(job, hardware, given)
    return InputError(
        f"With prompts of {job.workload.prompt_tokens} tokens and responses of {job.workload.response_tokens}, "
        f"a rank needs about {needed / 1e9:.1f} GB, and can use {hardware.usable / 1e9:.1f} of its "
        f"{hardware.memory / 1e9:.1f}. {advice}. "
        f"To try anyway, set memory.device_gb={needed / USABLE_SHARE / 1e9 + 1:.0f}."
    )


def _fit_on_same_devices(job: Job, hardware: Hardware, given: Choices) -> list[str]:
    for change in _changes(job, given):
        if fastest_plan(change.job, hardware, change.choices):
            return change.overrides
    return []


def _changes(job: Job, given: Choices) -> Iterator[_Change]:
    """Yield changes in order, from those that leave training as it is to those that alter it most."""
    unset_all = []
    for name, key in CONFIG_KEYS.items():
        if getattr(given, name) is not None:
            unset_all.append(f"{key}=null")
            yield _Change([f"{key}=null"], job, replace(given, **{name: None}))

    for model_overrides, shape in _model_changes(job):
        changed = _with_shape(job, shape)
        yield _Change([*unset_all, *model_overrides], changed, Choices())
        if job.vllm_ranks:
            overrides = [*unset_all, "rollout=transformers", *model_overrides]
            yield _Change(overrides, replace(changed, vllm_ranks=0), Choices())


def _model_changes(job: Job) -> Iterator[tuple[list[str], ModelShape]]:
    """Yield the model as it is, then with LoRA, and then with LoRA on 4-bit weights."""
    yield [], job.shape
    if not job.workload.groups:
        return
    add_lora = []
    if not job.shape.lora:
        add_lora = [f"model.lora_rank={SUGGESTED_LORA_RANK}"]
        yield add_lora, job.shape.with_lora(SUGGESTED_LORA_RANK, quantized=False)
    yield [*add_lora, "model.quantize=nf4"], job.shape.with_lora(SUGGESTED_LORA_RANK, quantized=True)


def _with_shape(job: Job, shape: ModelShape) -> Job:
    """Return the job with another shape for the actor, and for the frozen models that are copies of the actor."""
    frozen = []
    for model in job.frozen:
        frozen_shape = shape if model.shape == job.shape else model.shape
        is_actor_without_adapters = shape.lora and frozen_shape == shape and not model.has_masters
        if not is_actor_without_adapters:
            frozen.append(FrozenShape(frozen_shape, model.has_masters))
    return replace(job, shape=shape, frozen=frozen)


def _fit_on_more_ranks(job: Job, hardware: Hardware, given: Choices) -> list[str]:
    if not job.on_gpu:
        return []
    choices = replace(given, cpu_offload=bool(given.cpu_offload), shard_size=None)  # offload only if the user asked
    for ranks in SUGGESTED_WORLD_SIZES:
        if ranks <= job.ranks:
            continue
        cluster = replace(hardware, node_ranks=min(ASSUMED_NODE_RANKS, ranks))
        if fastest_plan(replace(job, ranks=ranks, sharded=True), cluster, choices):
            overrides = ["workers=ray", f"workers.world_size={ranks}"]
            if job.workload.groups % ranks:
                overrides.append(f"data.prompts_per_step={ceil(job.workload.groups / ranks) * ranks}")
            return overrides
    return []
