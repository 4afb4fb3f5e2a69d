"""Choose the memory settings that the user left unset: first the fastest strategy that fits, and then its budgets."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from math import floor

from orarl.workers.memory.estimate import Estimate, Job
from orarl.workers.microbatches import Budget

USABLE_SHARE = 0.9  # the rest is for the libraries themselves, and for gaps between tensors
MAX_VLLM_SHARE = 0.8
ASSUMED_NODE_RANKS = 8  # the GPUs of a node that is not at hand
MAX_WHOLE_SHARE = 0.5  # of a rank's memory, that a frozen model may take and not be sharded
MAX_VLLM_ROWS = 4096


@dataclass(frozen=True)
class Choices:
    """The user's values of the settings that the plan can choose. None is unset."""

    micro_batch_tokens: int | None = None
    keep_prefill_tokens: int | None = None
    gradient_checkpointing: bool | None = None
    gpu_memory_utilization: float | None = None
    cpu_offload: bool | None = None
    shard_size: int | None = None


CONFIG_KEYS = {  # of each field of `Choices`
    "micro_batch_tokens": "actor.micro_batch_tokens",
    "keep_prefill_tokens": "actor.keep_prefill_tokens",
    "gradient_checkpointing": "actor.gradient_checkpointing",
    "gpu_memory_utilization": "rollout.gpu_memory_utilization",
    "cpu_offload": "workers.cpu_offload",
    "shard_size": "workers.shard_size",
}


@dataclass(frozen=True)
class Hardware:
    """The memory of one rank, in bytes."""

    memory: float  # free on its device
    total: float  # of its device, which vLLM's `gpu_memory_utilization` is a share of
    host: float  # usable for offloading
    node_ranks: int = 1

    @property
    def usable(self) -> float:
        """The bytes that a plan may fill with tensors."""
        return USABLE_SHARE * self.memory


@dataclass(frozen=True)
class MemoryPlan:
    """The budgets with which every phase fits."""

    estimate: Estimate
    hardware: Hardware
    micro_batch_tokens: int
    max_micro_batch_tokens: int  # a micro-batch may grow to this, so that a long prompt is computed only once
    kept_tokens: int  # the prompt tokens whose prefill is kept for the update
    vllm_share: float  # its `gpu_memory_utilization`
    max_kept_tokens: int = 0  # the kept tokens may grow to this, for prompts that share a kept prefix

    @property
    def budget(self) -> Budget:
        """The limits by which rows are cut into micro-batches."""
        return Budget(self.micro_batch_tokens, self.max_micro_batch_tokens, self.estimate.shared_prefix_cost)

    @property
    def engine(self) -> str:
        """The name of the engine that the plan has room for."""
        return "vllm" if self.estimate.job.vllm_ranks else "transformers"

    @property
    def vllm_rows(self) -> int:
        """The most rows that vLLM may run. Their recurrent states must leave half of its cache for keys and values."""
        estimate = self.estimate
        cache = (self.vllm_share * self.hardware.total - estimate.vllm_bytes(rows=0)) * estimate.job.vllm_ranks
        return max(1, _largest(MAX_VLLM_ROWS, lambda rows: rows * estimate.vllm_state_per_row <= cache / 2))

    def can_decode(self, prompts: int, rows: int, lengths: tuple[int, int]) -> bool:
        """Say whether the transformers engine has room for `rows` rows on each of `prompts` prompts.

        `lengths` are those of a prompt and of a response.
        """
        return self._sampling(prompts, rows, lengths) <= self.hardware.usable

    @property
    def peaks(self) -> dict[str, float]:
        """The peak bytes of each phase, by the words that describe it."""
        peaks = {"at rest": self.estimate.at_rest, "sampling": self._sampling_peak()}
        if self.estimate.groups:
            peaks["updating"] = self.estimate.updating(self.budget, self.kept_tokens)
        return peaks

    def __str__(self) -> str:
        job = self.estimate.job
        subject = f"Memory on each of {job.ranks} ranks" if job.ranks > 1 else "Memory"
        peaks = ", ".join(f"{size / 1e9:.1f} GB {phase}" for phase, size in self.peaks.items())
        if self.estimate.pinned:
            peaks += f", and {self.estimate.pinned / 1e9:.1f} GB on the host"
        settings = " ".join(f"{CONFIG_KEYS[name]}={value}".lower() for name, value in self._settings().items())
        return f"{subject}, of {self.hardware.memory / 1e9:.1f} GB: about {peaks}. That is with {settings}."

    def _settings(self) -> dict[str, object]:
        """Return the chosen value of each setting that matters for this job."""
        estimate = self.estimate
        job = estimate.job
        settings: dict[str, object] = {"micro_batch_tokens": self.micro_batch_tokens}
        if job.keeps_prefill:
            settings["keep_prefill_tokens"] = self.kept_tokens
        if estimate.groups:
            settings["gradient_checkpointing"] = estimate.checkpointing
        if job.vllm_ranks and job.on_gpu:
            settings["gpu_memory_utilization"] = self.vllm_share
        if estimate.offload:
            settings["cpu_offload"] = True
        if job.ranks > 1:
            settings["shard_size"] = estimate.shards
        return settings

    def _sampling(self, prompts: int, rows: int, lengths: tuple[int, int]) -> float:
        return self.estimate.sampling(self.micro_batch_tokens, self.kept_tokens, prompts, rows, lengths)

    def _sampling_peak(self) -> float:
        estimate = self.estimate
        workload = estimate.job.workload
        if estimate.job.vllm_ranks:
            vllm = self.vllm_share * self.hardware.total if estimate.job.on_gpu else 0
            return estimate.at_rest + vllm
        # The engine decodes as many rows, and then as many prompts, as fit. One row of validation may need more.
        lengths = (workload.prompt_tokens, workload.response_tokens)
        rows = _largest(workload.samples, lambda rows: self.can_decode(1, rows, lengths))
        prompts = _largest(estimate.groups, lambda prompts: self.can_decode(prompts, rows, lengths))
        return max(self._sampling(prompts, rows, lengths), self._sampling(1, 1, workload.longest_sampled))


def fastest_plan(job: Job, hardware: Hardware, given: Choices) -> MemoryPlan | None:
    """Return the fastest plan that fits and keeps the user's choices, or None if there is none."""
    strategies = _strategies(job, hardware, given)
    fitting = [strategy for strategy in strategies if _min_peak(strategy, hardware, given) <= hardware.usable]
    if not fitting:
        return None
    plan = _choose_budgets(fitting[0], hardware, given)
    with_checkpointing = replace(fitting[0], checkpointing=True)
    if given.micro_batch_tokens is None and with_checkpointing in fitting and _is_cramped(plan):
        return _choose_budgets(with_checkpointing, hardware, given)
    return plan


def min_peak(job: Job, hardware: Hardware, given: Choices) -> float:
    """Return the fewest bytes in which the job could run with the user's choices."""
    return min(_min_peak(strategy, hardware, given) for strategy in _strategies(job, hardware, given))


def _strategies(job: Job, hardware: Hardware, given: Choices) -> list[Estimate]:
    """List the ways to hold weights and activations that the user's choices allow, fastest first."""
    offloads = [False, True] if job.on_gpu else [False]
    if given.cpu_offload is not None:
        offloads = [given.cpu_offload]
    shard_sizes = [given.shard_size] if given.shard_size else _shard_sizes(job, hardware)
    checkpointings = [False, True] if given.gradient_checkpointing is None else [given.gradient_checkpointing]

    strategies = []
    for offload, shards, checkpointing in product(offloads, shard_sizes, checkpointings):
        estimate = Estimate(job, checkpointing=checkpointing, offload=offload, shards=shards)
        if given.cpu_offload or not offload or estimate.pinned <= hardware.host:
            strategies.append(estimate)
    return strategies


def _shard_sizes(job: Job, hardware: Hardware) -> list[int]:
    """List how many ranks may share a copy of the weights. A frozen model that fits easily is never gathered."""
    sizes = {hardware.node_ranks, job.ranks}
    is_frozen = job.shape.lora or not job.workload.groups
    whole = Estimate(job, checkpointing=False, offload=False, shards=1)
    if is_frozen and whole.at_rest <= MAX_WHOLE_SHARE * hardware.usable:
        sizes.add(1)
    return sorted(sizes)


def _min_peak(estimate: Estimate, hardware: Hardware, given: Choices) -> float:
    """Return a strategy's peak with the smallest budgets that the user's choices allow."""
    job = estimate.job
    tokens = given.micro_batch_tokens or 1
    kept_tokens = given.keep_prefill_tokens or 0
    if not job.vllm_ranks:
        sampling = estimate.sampling(tokens, kept_tokens, prompts=1, rows=1, lengths=job.workload.longest_sampled)
    elif job.on_gpu:
        requested = (given.gpu_memory_utilization or 0) * hardware.total
        sampling = estimate.at_rest + max(estimate.min_vllm, requested)
    else:
        sampling = estimate.at_rest
    if not estimate.groups:
        return sampling
    return max(sampling, estimate.updating(Budget(tokens, 0), kept_tokens))


def _is_cramped(plan: MemoryPlan) -> bool:
    """Say whether a plan's micro-batches are so small that gradient checkpointing would be faster.

    Checkpointing costs a third more. Tiny micro-batches cost more still, as do those that split a long prompt's group.
    """
    estimate = plan.estimate
    unsplit_group = estimate.one_group_micro_batch_tokens(Budget(1, estimate.step_tokens))
    enough = max(estimate.job.backend.preferred_micro_batch_tokens // 4, unsplit_group)
    available = max(plan.max_micro_batch_tokens, estimate.min_micro_batch_tokens)
    return available < min(enough, estimate.step_tokens)


def _choose_budgets(estimate: Estimate, hardware: Hardware, given: Choices) -> MemoryPlan:
    """Give the memory that a strategy leaves to micro-batches first, and then to kept prefills."""
    job = estimate.job
    workload = job.workload
    preferred_tokens = job.backend.preferred_micro_batch_tokens  # larger micro-batches are no faster
    given_kept = given.keep_prefill_tokens or 0

    def update_fits(budget: Budget, kept_tokens: int) -> bool:
        return not estimate.groups or estimate.updating(budget, kept_tokens) <= hardware.usable

    tokens = given.micro_batch_tokens
    if tokens is None:
        tokens = max(1, _largest(preferred_tokens, lambda size: update_fits(Budget(size, 0), given_kept)))
        group_tokens = estimate.group_tokens(workload.rows)
        if group_tokens < tokens < preferred_tokens:  # memory is short, so round down to whole groups, for a margin
            tokens -= tokens % group_tokens
    max_tokens = max(
        tokens, _largest(2 * workload.prompt_tokens, lambda size: update_fits(Budget(tokens, size), given_kept))
    )

    def can_keep(kept_tokens: int) -> bool:
        """Kept prefills must leave room to decode all of a step's samples in one batch."""
        lengths = (workload.prompt_tokens, workload.response_tokens)
        training = estimate.sampling(tokens, kept_tokens, estimate.groups, workload.samples, lengths)
        validation = estimate.sampling(tokens, kept_tokens, 1, 1, workload.longest_sampled)
        return update_fits(Budget(tokens, max_tokens), kept_tokens) and max(training, validation) <= hardware.usable

    if not job.keeps_prefill:
        max_kept = 0
        kept = 0
    elif given.keep_prefill_tokens is None:
        max_kept = _largest(max(preferred_tokens, 2 * workload.prompt_tokens), can_keep)
        kept = min(preferred_tokens, max_kept)
    else:
        max_kept = given_kept
        kept = given_kept

    free_share = floor(100 * (hardware.usable - estimate.at_rest) / hardware.total) / 100
    return MemoryPlan(
        estimate=estimate,
        hardware=hardware,
        micro_batch_tokens=tokens,
        max_micro_batch_tokens=max_tokens,
        kept_tokens=kept,
        vllm_share=given.gpu_memory_utilization or min(MAX_VLLM_SHARE, free_share),
        max_kept_tokens=max_kept,
    )


def _largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest size from 1 to `limit` that fits, or 0. All sizes below one that fits must fit too."""
    return bisect_right(range(1, limit + 1), False, key=lambda size: not fits(size))
