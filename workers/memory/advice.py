"""What to tell a user whose job cannot fit: the smallest change with which it would."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from orarl.errors import InputError
from orarl.workers.memory.estimate import Job
from orarl.workers.memory.plan import KEYS, NODE_RANKS, USABLE, Choices, Hardware, fastest_plan, least_peak

MORE_RANKS = 2, 4, 8, 16, 32, 64


def refusal(job: Job, hardware: Hardware, given: Choices) -> InputError:
    here = (text for text, changed, choices in _changes(job, given) if fastest_plan(changed, hardware, choices))
    changes = [change for change in (next(here, None), _more_ranks(job, hardware, given)) if change]
    advice = f"It would fit with {', or with '.join(changes)}" if changes else "Use a smaller model or shorter records"
    least = least_peak(job, hardware, given)
    return InputError(
        f"With prompts of {job.load.prompt} tokens and replies of {job.load.reply}, a rank needs about "
        f"{least / 1e9:.1f} GB, and can use {hardware.room / 1e9:.1f} of its {hardware.memory / 1e9:.1f}. "
        f"{advice}. To try anyway, set memory.device_gb={least / USABLE / 1e9 + 1:.0f}."
    )


def _changes(job: Job, given: Choices) -> Iterator[tuple[str, Job, Choices]]:
    """On the same devices: from what leaves training as it is, to what changes it most."""
    unset = {name: f"{key}=null" for name, key in KEYS.items() if getattr(given, name) is not None}
    for name, text in unset.items():
        yield text, job, replace(given, **{name: None})
    engines = {"": job} | ({"rollout=transformers": replace(job, vllm_ranks=0)} if job.vllm_ranks else {})
    shapes, lora = {"": job.shape}, "" if job.shape.lora else "model.lora_rank=16"
    if job.load.groups:
        shapes.setdefault(lora, job.shape.with_lora(16, quantized=False))
        shapes[f"{lora} model.quantize=nf4".strip()] = job.shape.with_lora(16, quantized=True)
    for (model, shape), (engine, own) in product(shapes.items(), engines.items()):
        # Under LoRA the reference is the model itself, unless it moves.
        frozen = [(shape if other == job.shape else other, moves) for other, moves in job.frozen]
        frozen = [(other, moves) for other, moves in frozen if moves or not (shape.lora and other == shape)]
        text = " ".join(filter(None, [*unset.values(), engine, model]))
        yield text, replace(own, shape=shape, frozen=frozen), Choices()


def _more_ranks(job: Job, hardware: Hardware, given: Choices) -> str | None:
    choices = replace(given, cpu_offload=bool(given.cpu_offload), shard_size=None)
    for ranks in (ranks for ranks in MORE_RANKS if ranks > job.ranks and job.on_gpu):
        node = replace(hardware, node_ranks=min(NODE_RANKS, ranks))
        if fastest_plan(replace(job, ranks=ranks, sharded=True), node, choices):
            prompts = f" data.prompts_per_step={job.load.groups + -job.load.groups % ranks}"
            return f"workers=ray workers.world_size={ranks}" + prompts * bool(job.load.groups % ranks)
    return None
