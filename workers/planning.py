"""From a `WorkerConfig` to a backend and a memory plan, either for this rank's device or, in a dry run, for another."""

import logging
import math
from dataclasses import replace

import torch
import torch.distributed as dist

from orarl.models.files import ModelFiles
from orarl.models.settings import ModelConfig
from orarl.runtime.host_memory import allotted_memory
from orarl.workers.backend_check import choose_backend
from orarl.workers.backends import Backend, FlashBackend, backends_for
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.memory.advice import does_not_fit_error
from orarl.workers.memory.estimate import FrozenShape, Job
from orarl.workers.memory.plan import ASSUMED_NODE_RANKS, USABLE_SHARE, Choices, Hardware, MemoryPlan, fastest_plan
from orarl.workers.memory.shape import ModelShape, shape_of
from orarl.workers.rollout.engines import ENGINES, has_room_for_vllm, would_vllm_pay
from orarl.workers.weights.loading import load_model
from orarl.workers.worker_config import WorkerConfig

logger = logging.getLogger(__name__)


def plan_rank(config: WorkerConfig, files: ModelFiles, node_ranks: int = 0) -> MemoryPlan:
    """Choose this rank's backend, engine and budgets, or raise `InputError` if the job cannot fit.

    With `node_ranks`, all ranks of the process group must call this, and they get the same plan.
    """
    device = choose_device()
    dtype = compute_dtype(config.model.dtype, files.config)
    engines = _engines_to_try(config, files, dtype)  # before any model is built, as vLLM must load its libraries first
    candidates = backends_for(config.model.backend, device.type, dtype)
    backend = choose_backend(candidates, files.config, config.model, device, dtype)
    if files.family.recurrent_layer and isinstance(backend, FlashBackend) and not backend.packs_sequences:
        logger.warning('Linear attention runs without its fused kernels. In the checkout: pip install ".[hybrid]"')
    hardware = _measure_hardware(config, device, node_ranks or 1)
    if not node_ranks:
        return _plan(config, backend, dtype, hardware, engines, on_gpu=device.type == "cuda")

    # Candidates are listed fastest first. All ranks take the slowest backend and the least memory that any one has.
    world_size = dist.get_world_size()
    reports = [(0, hardware)] * world_size
    dist.all_gather_object(reports, (candidates.index(backend), hardware))
    backend = candidates[max(index for index, _ in reports)]
    hardware = min((reported for _, reported in reports), key=lambda reported: reported.memory)
    return _plan(config, backend, dtype, hardware, engines, on_gpu=device.type == "cuda", sharded_ranks=world_size)


def _engines_to_try(config: WorkerConfig, files: ModelFiles, dtype: torch.dtype) -> list[str]:
    """List the engines that may serve, with the fastest first. Raise `InputError` if the user's choice cannot."""
    engine = config.rollout.engine
    if engine != "auto":
        ENGINES[engine].check(files.config, config.model.dtype)
        return [engine]
    if would_vllm_pay(config.rollout, config.workload, files.config, dtype):
        return ["vllm", "transformers"]
    return ["transformers"]


def plan_dry_run(config: WorkerConfig, files: ModelFiles) -> MemoryPlan | None:
    """Plan without starting a worker. Return None if the ranks may be on machines of which nothing is known."""
    if config.memory.device_gb is not None:
        return _plan_for_other_machine(config, config.memory.device_gb * 1e9)
    if config.workers.name == "ray":
        return None
    device = choose_device()
    dtype = compute_dtype(config.model.dtype, files.config)
    backend = backends_for(config.model.backend, device.type, dtype)[0]
    hardware = _measure_hardware(config, device, node_ranks=1)
    engines = _engines_to_try(config, files, dtype) if config.rollout.engine == "auto" else [config.rollout.engine]
    return _plan(config, backend, dtype, hardware, engines, on_gpu=device.type == "cuda")


def _plan_for_other_machine(config: WorkerConfig, device_bytes: float) -> MemoryPlan:
    """Plan for devices of this size, which are GPUs unless the user has asked for the CPU backend."""
    on_gpu = config.model.backend != "cpu"
    auto_dtype = torch.bfloat16 if on_gpu else torch.float32
    dtype = auto_dtype if config.model.dtype == "auto" else getattr(torch, config.model.dtype)
    backend = backends_for(config.model.backend, "cuda" if on_gpu else "cpu", dtype)[0]
    backend.packs_sequences = isinstance(backend, FlashBackend)  # that machine will have the fused kernels

    ranks = 0
    node_ranks = 1
    if config.workers.name == "ray":
        ranks = (config.workers.world_size or ASSUMED_NODE_RANKS) - config.workers.sampler_ranks
        node_ranks = max(size for size in range(1, ASSUMED_NODE_RANKS + 1) if max(1, ranks) % size == 0)
    hardware = Hardware(memory=device_bytes, total=device_bytes, host=math.inf, node_ranks=node_ranks)
    engine = "vllm" if config.rollout.engine == "vllm" else "transformers"
    return _plan(config, backend, dtype, hardware, [engine], on_gpu=on_gpu, sharded_ranks=ranks)


def _measure_hardware(config: WorkerConfig, device: torch.device, node_ranks: int) -> Hardware:
    host = allotted_memory() / node_ranks
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else (host, host)
    if config.memory.device_gb is not None:
        free = config.memory.device_gb * 1e9
    return Hardware(memory=free, total=total, host=USABLE_SHARE * host, node_ranks=node_ranks)


def _plan(
    config: WorkerConfig,
    backend: Backend,
    dtype: torch.dtype,
    hardware: Hardware,
    engines: list[str],
    *,
    on_gpu: bool,
    sharded_ranks: int = 0,
) -> MemoryPlan:
    """Plan for FSDP2 over `sharded_ranks` ranks or, if that is 0, for one process."""

    def measure(folder: str, settings: ModelConfig) -> ModelShape:
        return shape_of(load_model(folder, settings, weights=False), settings, config.actor.share_prefix)

    job = Job(
        shape=measure(config.folder, config.model),
        workload=config.workload,
        backend=backend,
        dtype_bytes=dtype.itemsize,
        on_gpu=on_gpu,
        ranks=sharded_ranks or 1,
        sharded=sharded_ranks > 0,
        frozen=[
            FrozenShape(measure(source.folder, source.settings), has_masters=source.follows)
            for source in config.frozen.values()
            if source.folder
        ],
        vllm_ranks=config.rollout.tensor_parallel if engines == ["vllm"] else 0,
        on_policy=config.actor.on_policy,
    )
    given = Choices(
        micro_batch_tokens=config.actor.micro_batch_tokens,
        keep_prefill_tokens=config.actor.keep_prefill_tokens,
        gradient_checkpointing=config.actor.gradient_checkpointing,
        gpu_memory_utilization=config.rollout.gpu_memory_utilization,
        cpu_offload=config.workers.cpu_offload,
        shard_size=config.workers.shard_size if sharded_ranks else None,
    )
    plan = fastest_plan(job, hardware, given)
    if len(engines) > 1:
        with_vllm = fastest_plan(replace(job, vllm_ranks=1), hardware, given)
        if with_vllm and has_room_for_vllm(with_vllm, plan):
            return with_vllm
    if plan is None:
        raise does_not_fit_error(job, hardware, given)
    return plan
