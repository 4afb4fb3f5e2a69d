"""From a rank's setup to its backend and its memory plan: on its own device, or in a dry run for another."""

import logging

import psutil
import torch
import torch.distributed as dist

from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.workers.backends import Backend, FlashBackend, backends_for
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.memory.advice import refusal
from orarl.workers.memory.estimate import Job
from orarl.workers.memory.plan import NODE_RANKS, USABLE, Choices, Hardware, MemoryPlan, fastest_plan
from orarl.workers.memory.shape import Shape, shape_of
from orarl.workers.trial import first_that_agrees
from orarl.workers.weights.loading import load_model
from orarl.workers.worker_config import WorkerConfig

logger = logging.getLogger(__name__)


def plan_rank(setup: WorkerConfig, files: ModelFiles, node_ranks: int = 0) -> MemoryPlan:
    """With `node_ranks`, for one of the ranks that have joined a process group. All of them get the same budgets."""
    device, dtype = choose_device(), compute_dtype(setup.model.dtype)
    candidates = backends_for(setup.model.backend, device.type, dtype)
    backend = first_that_agrees(candidates, files.config, setup.model, device, dtype)
    if files.family.recurrent_layer and isinstance(backend, FlashBackend) and not backend.packs_sequences:
        logger.warning('Linear attention runs without its fused kernels. In the checkout: pip install ".[hybrid]"')
    hardware = _this_machine(setup, device, node_ranks or 1)
    if not node_ranks:
        return _plan(setup, backend, dtype, device.type, hardware)
    seen = [(0, hardware)] * dist.get_world_size()
    dist.all_gather_object(seen, (candidates.index(backend), hardware))
    backend, hardware = candidates[max(n for n, _ in seen)], min((own for _, own in seen), key=lambda own: own.memory)
    return _plan(setup, backend, dtype, device.type, hardware, dist.get_world_size())


def plan_dry_run(setup: WorkerConfig) -> MemoryPlan | None:
    """None where the ranks may be on machines of which nothing is known."""
    model, workers, ray = setup.model, setup.workers, setup.workers.name == "ray"
    if setup.memory.device_gb is None:
        if ray:
            return None
        device, dtype = choose_device(), compute_dtype(model.dtype)
        backend = backends_for(model.backend, device.type, dtype)[0]
        return _plan(setup, backend, dtype, device.type, _this_machine(setup, device, 1))
    kind = "cpu" if model.backend == "cpu" else "cuda"
    dtype = getattr(torch, model.dtype, torch.float32 if kind == "cpu" else torch.bfloat16)
    backend = backends_for(model.backend, kind, dtype)[0]
    backend.packs_sequences = isinstance(backend, FlashBackend)  # there, its kernels will be installed
    ranks = ((workers.world_size or NODE_RANKS) - workers.sampler_ranks) * ray
    node_ranks = max(n for n in range(1, NODE_RANKS + 1) if (ranks or 1) % n == 0)
    size = setup.memory.device_gb * 1e9
    return _plan(setup, backend, dtype, kind, Hardware(size, size, float("inf"), node_ranks), ranks)


def _this_machine(setup: WorkerConfig, device: torch.device, node_ranks: int) -> Hardware:
    host = psutil.virtual_memory().total / node_ranks
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (host, host)
    return Hardware(1e9 * (setup.memory.device_gb or 0) or free, total, USABLE * host, node_ranks)


def _plan(
    setup: WorkerConfig, backend: Backend, dtype: torch.dtype, device_type: str, hardware: Hardware, ranks: int = 0
) -> MemoryPlan:
    """Without `ranks`, for one process that is not sharded."""
    actor, rollout, workers = setup.actor, setup.rollout, setup.workers

    def shape(folder: str, settings: ModelConfig) -> Shape:
        return shape_of(load_model(folder, settings, weights=False), settings, actor.share_prefix)

    job = Job(
        shape=shape(setup.folder, setup.model),
        load=setup.load,
        backend=backend,
        size=dtype.itemsize,
        on_gpu=device_type == "cuda",
        ranks=ranks or 1,
        sharded=ranks > 0,
        frozen=[(shape(own.folder, own.settings), own.follows) for own in setup.frozen.values() if own.folder],
        vllm_ranks=rollout.tensor_parallel * (rollout.name == "vllm"),
        updates_once=actor.on_policy,
    )
    given = Choices(
        *(actor.micro_batch_tokens, actor.keep_prefill_tokens, actor.gradient_checkpointing),
        *(rollout.gpu_memory_utilization, workers.cpu_offload, workers.shard_size if ranks else None),
    )
    if (plan := fastest_plan(job, hardware, given)) is None:
        raise refusal(job, hardware, given)
    return plan
