"""`workers=ray`: a `Worker` on every rank of verl's `RayWorkerGroup`, each with one FSDP2 shard of the weights."""

import os
import uuid
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import ray
import torch
import torch.distributed as dist
from verl.single_controller.base import Worker as VerlWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from orarl.errors import InputError, RunError
from orarl.runtime.process import library_settings, prepare_process
from orarl.runtime.subprocesses import outlast_stop_signals
from orarl.workers.collectives import Rendezvous, backend, join_on_loopback
from orarl.workers.dispatch import Call, Result, Stream
from orarl.workers.distributed.ray_cluster import Placement
from orarl.workers.group import WorkerGroup
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

GRACE_S = 3.0  # after one rank fails, the others have this long to report their errors


class Rank(VerlWorker):
    """The Ray actor that holds one `Worker`."""

    def start(self, config: WorkerConfig, threads: int, store_name: str | None) -> None:
        """Join the process group, and build the worker.

        Ranks that are all on one node meet through a file called `store_name`, and open no port to the network.
        """
        prepare_process()
        outlast_stop_signals()
        torch.set_num_threads(threads)
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if not dist.is_initialized():
            timeout = timedelta(seconds=config.workers.timeout_s)
            if store_name is None:
                dist.init_process_group(backend(), timeout=timeout)
            else:
                store = dist.FileStore(_session_path(store_name), self.world_size)
                join_on_loopback(store, self.rank, self.world_size, timeout)
        self.worker = Worker(config, node_ranks=int(os.environ["RAY_LOCAL_WORLD_SIZE"]))

    def run(self, call: Call[Result]) -> Result:
        """Return the result of a call on the worker."""
        return call(self.worker)

    def stream(self, call: Call[Stream[Result]]) -> Stream[Result]:
        """Yield the items of a call on the worker. Ray streams them, because this is a generator."""
        yield from call(self.worker)


class RayGroup(WorkerGroup):
    """One worker for each GPU, each in a Ray actor."""

    def __init__(self, config: WorkerConfig, placement: Placement) -> None:
        self.world_size = placement.world_size
        self.store_name = f"store-{uuid.uuid4().hex}" if placement.one_node else None
        self.has_stuck_ranks = False
        self.synced_names: list[str] | None = None  # of the weights that samplers get, once they are connected
        self.pool = RayResourcePool(placement.ranks_per_node, use_gpu=placement.gpu, max_colocate_count=1)
        self.ranks = RayWorkerGroup(
            self.pool,
            RayClassWithInitArgs(ray.remote(Rank)),
            device_name="cuda" if placement.gpu else "cpu",
            worker_env={"OMP_NUM_THREADS": str(placement.cpus_per_rank), **library_settings()},
        )
        try:
            self.start(config, placement.cpus_per_rank)
        except BaseException:
            self.close()
            raise

    def start(self, config: WorkerConfig, threads: int) -> None:
        """Build a new worker on every rank."""
        self._wait([rank.start.remote(config, threads, self.store_name) for rank in self.ranks.workers])

    def run(self, calls: Sequence[Call[Result]]) -> list[Result]:
        return self._wait(self._submit(calls))

    def stream(self, calls: Sequence[Call[Stream[Result]]]) -> Stream[tuple[int, Result]]:
        self._check_ranks()
        generators = [rank.stream.remote(call) for rank, call in zip(self.ranks.workers, calls, strict=True)]
        outcomes = [generator.completed() for generator in generators]
        running = list(generators)
        while running:
            (generator,), _ = ray.wait(running)
            rank = generators.index(generator)
            item_ref = next(generator, None)
            if item_ref is None:
                running.remove(generator)
                continue
            try:
                item = ray.get(item_ref)
            except ray.exceptions.RayError:
                outcomes[rank] = item_ref  # `_wait` raises this error, unless another rank's explains it
                break
            yield rank, item
        self._wait(outcomes)

    def send_weights(self, samplers: WorkerGroup) -> None:
        assert isinstance(samplers, RayGroup)
        if self.synced_names is None:
            find_rendezvous = partial(_side_rendezvous, store_name=self.store_name)
            rendezvous = self.run([find_rendezvous] * self.world_size)[0]
            connect = Worker.connect.bind(rendezvous, samplers.world_size)
            self._run_with(samplers, connect, connect)
            self.synced_names = Worker.trainable_names.dispatch(self)
        send = Worker.send_weights.bind(self.synced_names)
        receive = Worker.receive_weights.bind(self.synced_names)
        self._run_with(samplers, send, receive)

    def close(self) -> None:
        for rank in self.ranks.workers:
            ray.kill(rank)
        for placement_group in self.pool.pgs:
            ray.util.remove_placement_group(placement_group)

    def _run_with(self, samplers: "RayGroup", actor_call: Call[None], sampler_call: Call[None]) -> None:
        """Run a collective on both groups. One wait covers all ranks, so that a failure on either side ends it."""
        refs = self._submit([actor_call] * self.world_size)
        refs += samplers._submit([sampler_call] * samplers.world_size)
        self._wait(refs)

    def _submit(self, calls: Sequence[Call[Any]]) -> list[ray.ObjectRef]:
        self._check_ranks()
        return [rank.run.remote(call) for rank, call in zip(self.ranks.workers, calls, strict=True)]

    def _check_ranks(self) -> None:
        if self.has_stuck_ranks:
            raise RunError("a rank has died, or still waits for one that failed")

    def _wait(self, refs: list[ray.ObjectRef]) -> list[Any]:
        """Return every rank's result. A failure ends the wait, since the other ranks may be stuck in a collective."""
        results = {}
        failures: dict[int, ray.exceptions.RayError] = {}
        pending = refs
        while pending:
            ready, pending = ray.wait(pending, timeout=GRACE_S if failures else None)
            if not ready:
                break
            rank = refs.index(ready[0])
            try:
                results[rank] = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                failures[rank] = error
        self.has_stuck_ranks = bool(pending)
        if failures:
            _raise_root_cause(failures)
        return [results[rank] for rank in range(len(refs))]


def _raise_root_cause(failures: dict[int, ray.exceptions.RayError]) -> NoReturn:
    """Raise a rank's death if there was one, as it explains its peers' broken connections, and else the first error."""
    for rank, failure in failures.items():
        if not isinstance(failure, ray.exceptions.RayTaskError):
            raise RunError(f"The worker of rank {rank} died. Run the same command to resume.\n{failure}")
    rank, failure = next(iter(failures.items()))
    if isinstance(failure.cause, InputError | RunError | OSError | torch.OutOfMemoryError):
        raise failure.cause
    raise RunError(f"The worker of rank {rank} failed.\n{failure}")


def _side_rendezvous(_: Worker, store_name: str | None) -> Rendezvous:
    """Return where the actors and the samplers meet, which is beside where the actors met each other."""
    if store_name is not None:
        return _session_path(f"{store_name}-link")
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def _session_path(name: str) -> str:
    """Return a path in this node's Ray session folder."""
    return os.path.join(ray._private.worker._global_node.get_session_dir_path(), name)
