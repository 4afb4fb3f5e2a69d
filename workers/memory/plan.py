"""Choose the memory settings that the user left unset."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from math import floor

from orarl.workers.memory.estimate import Estimate, Job
from orarl.workers.microbatches import Budget

USABLE = 0.9  # the rest is for the libraries themselves, and for gaps between tensors
MOST_FOR_VLLM = 0.8
NODE_RANKS = 8  # what a node that is not at hand is taken to have
LONG_REPLY = 256  # tokens. Our own engine has no CUDA graphs, so each token waits for the host


@dataclass(frozen=True)
class Choices:
    """The settings that the plan may choose, under their keys' names. None is unset."""

    micro_batch_tokens: int | None = None
    keep_prefill_tokens: int | None = None
    gradient_checkpointing: bool | None = None
    gpu_memory_utilization: float | None = None
    cpu_offload: bool | None = None
    shard_size: int | None = None


_SECTIONS = "actor", "actor", "actor", "rollout", "workers", "workers"
KEYS = {field.name: f"{section}.{field.name}" for field, section in zip(fields(Choices), _SECTIONS, strict=True)}


@dataclass(frozen=True)
class Hardware:
    """What one rank has, in bytes."""

    memory: float
    total: float  # what vLLM's share is a share of
    host: float  # for offloading
    node_ranks: int = 1

    @property
    def room(self) -> float:
        return USABLE * self.memory


@dataclass(frozen=True)
class MemoryPlan:
    """Budgets with which every phase fits."""

    estimate: Estimate
    hardware: Hardware
    pass_tokens: int
    most_pass_tokens: int  # to which a pass may grow, so that a long prompt is not computed again for each response
    kept_tokens: int
    vllm_share: float
    most_kept_tokens: int = 0  # to which those may grow, for further questions on a prompt that is kept

    def decodes(self, prompts: int, rows: int, lengths: tuple[int, int]) -> bool:
        """Whether our own engine has room for such a batch."""
        return self.estimate.sampling(self.pass_tokens, self.kept_tokens, prompts, rows, lengths) <= self.hardware.room

    @property
    def budget(self) -> Budget:
        return Budget(self.pass_tokens, self.most_pass_tokens, self.estimate.copy_share)

    @property
    def peaks(self) -> dict[str, float]:
        estimate, job = self.estimate, self.estimate.job
        peaks = {"at rest": estimate.rest}
        if job.vllm_ranks:
            peaks["sampling"] = estimate.rest + self.vllm_share * self.hardware.total * job.on_gpu
        else:
            lengths, rows = (job.load.prompt, job.load.reply), job.load.samples
            rows = _most(rows, lambda n: self.decodes(1, n, lengths))
            prompts = _most(estimate.groups, lambda n: self.decodes(n, rows, lengths))
            batches = (prompts, rows, lengths), (1, 1, job.load.answered)
            peaks["sampling"] = max(estimate.sampling(self.pass_tokens, self.kept_tokens, *own) for own in batches)
        if estimate.groups:
            peaks["updating"] = estimate.update(self.budget, self.kept_tokens)
        return peaks

    def __str__(self) -> str:
        estimate, job = self.estimate, self.estimate.job
        chosen = {  # each value, and whether it matters here
            "micro_batch_tokens": (self.pass_tokens, True),
            "keep_prefill_tokens": (self.kept_tokens, job.keeps_prefill),
            "gradient_checkpointing": (estimate.checkpointing, estimate.groups > 0),
            "gpu_memory_utilization": (self.vllm_share, job.vllm_ranks and job.on_gpu),
            "cpu_offload": (True, estimate.offload),
            "shard_size": (estimate.shards, job.ranks > 1),
        }
        peaks = ", ".join(f"{value / 1e9:.1f} GB {phase}" for phase, value in self.peaks.items())
        host = f", and {estimate.on_host / 1e9:.1f} GB on the host" * bool(estimate.on_host)
        each = f"Memory on each of {job.ranks} ranks" if job.ranks > 1 else "Memory"
        settings = " ".join(f"{KEYS[name]}={value}".lower() for name, (value, shown) in chosen.items() if shown)
        text = f"{each}, of {self.hardware.memory / 1e9:.1f} GB: about {peaks}{host}. That is with {settings}."
        slow = job.on_gpu and not job.vllm_ranks and job.load.samples and job.load.reply >= LONG_REPLY
        return f"{text} Replies this long are faster with rollout=vllm, where it has room." if slow else text


def fastest_plan(job: Job, hardware: Hardware, given: Choices) -> MemoryPlan | None:
    """None if nothing fits."""
    ways = [way for way in _ways(job, hardware, given) if _least(way, hardware, given) <= hardware.room]
    if not ways:
        return None
    plan, recomputing = _budgets(ways[0], hardware, given), replace(ways[0], checkpointing=True)
    # Recomputing costs a third more. Passes that are tiny, or that split a group with a long prompt, cost more still.
    enough = max(job.backend.pass_tokens // 4, ways[0].longest_pass(Budget(1, ways[0].step_tokens)))
    cramped = max(plan.most_pass_tokens, ways[0].least_pass) < min(enough, ways[0].step_tokens)
    if cramped and given.micro_batch_tokens is None and recomputing in ways:
        return _budgets(recomputing, hardware, given)
    return plan


def least_peak(job: Job, hardware: Hardware, given: Choices) -> float:
    return min(_least(way, hardware, given) for way in _ways(job, hardware, given))


def _ways(job: Job, hardware: Hardware, given: Choices) -> Iterator[Estimate]:
    """How weights and activations may be held, fastest first."""
    offloads = [False, True][: 1 + job.on_gpu] if given.cpu_offload is None else [given.cpu_offload]
    shards = [given.shard_size] if given.shard_size else sorted({hardware.node_ranks, job.ranks})
    recomputes = [False, True] if given.gradient_checkpointing is None else [given.gradient_checkpointing]
    for offload, size, checkpointing in product(offloads, shards, recomputes):
        estimate = Estimate(job, checkpointing, offload, size)
        if given.cpu_offload or estimate.on_host <= hardware.host:
            yield estimate


def _least(estimate: Estimate, hardware: Hardware, given: Choices) -> float:
    """The peak with the smallest budgets that the user's settings allow."""
    job, tokens, kept = estimate.job, given.micro_batch_tokens or 1, given.keep_prefill_tokens or 0
    if job.vllm_ranks:
        awake = max(estimate.least_vllm, (given.gpu_memory_utilization or 0) * hardware.total)
        sampling = estimate.rest + awake * job.on_gpu
    else:
        sampling = estimate.sampling(tokens, kept, 1, 1, job.load.answered)
    return max(sampling, estimate.update(Budget(tokens, 0), kept) if estimate.groups else 0)


def _budgets(estimate: Estimate, hardware: Hardware, given: Choices) -> MemoryPlan:
    job, load, room, wanted = estimate.job, estimate.job.load, hardware.room, estimate.job.backend.pass_tokens
    kept = given.keep_prefill_tokens or 0

    def updates(tokens: int, most: int, kept: int) -> bool:
        return not estimate.groups or estimate.update(Budget(tokens, most), kept) <= room

    if (tokens := given.micro_batch_tokens) is None:
        tokens, group = max(1, _most(wanted, lambda n: updates(n, 0, kept))), estimate.group_tokens(load.rows)
        tokens -= tokens % group if group < tokens < wanted else 0  # where memory is short, the rest is margin
    most = max(tokens, _most(2 * load.prompt, lambda n: updates(tokens, n, kept)))
    most_kept = kept
    if given.keep_prefill_tokens is None:  # not at the price of decoding a step's samples in more than one batch
        batches = (estimate.groups, load.samples, (load.prompt, load.reply)), (1, 1, load.answered)
        most_kept = _most(
            max(wanted, 2 * load.prompt),
            lambda n: updates(tokens, most, n) and all(estimate.sampling(tokens, n, *own) <= room for own in batches),
        )
        kept = min(wanted, most_kept)
    share = min(MOST_FOR_VLLM, floor(100 * (room - estimate.rest) / hardware.total) / 100)
    share, keeps = given.gpu_memory_utilization or share, job.keeps_prefill
    return MemoryPlan(estimate, hardware, tokens, most, kept * keeps, share, most_kept * keeps)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `limit` that fits, or 0."""
    return bisect_right(range(1, limit + 1), False, key=lambda number: not fits(number))
