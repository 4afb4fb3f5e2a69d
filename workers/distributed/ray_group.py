"""`workers=ray`: the same worker on every rank of verl's `RayWorkerGroup`, each with one FSDP2 shard."""

import os
import uuid
from collections.abc import Generator, Iterator, Sequence
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from verl.single_controller.base import Worker as VerlWorker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from orarl.errors import InputError, RunError
from orarl.runtime.process import library_settings, outlast_stop_signals, prepare_process
from orarl.workers.distributed.collectives import Rendezvous, backend, join_on_loopback
from orarl.workers.distributed.ray_cluster import Placement
from orarl.workers.group import WorkerGroup
from orarl.workers.worker import Worker
from orarl.workers.worker_config import WorkerConfig

GRACE_S = 3.0  # after one rank fails, how long the others get to say why


def _in_session(name: str) -> str:
    return os.path.join(ray._private.worker._global_node.get_session_dir_path(), name)


def _meeting(_: Worker, store: str | None) -> Rendezvous:
    """Beside the place where this rank's own group met."""
    return _in_session(f"{store}-link") if store else (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


class Rank(VerlWorker):
    """The Ray actor that holds one `Worker`."""

    def start(self, setup: WorkerConfig, threads: int, store: str | None) -> None:
        """Ranks that share one node meet through a file named `store`, and open no port to the network."""
        prepare_process()
        outlast_stop_signals()
        torch.set_num_threads(threads)
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        timeout = timedelta(seconds=setup.workers.timeout_s)
        if store is not None and not dist.is_initialized():
            join_on_loopback(dist.FileStore(_in_session(store), self.world_size), self.rank, self.world_size, timeout)
        elif not dist.is_initialized():
            dist.init_process_group(backend(), timeout=timeout)
        self.worker = Worker(setup, int(os.environ["RAY_LOCAL_WORLD_SIZE"]))

    def call(self, method: Any, arguments: tuple[Any, ...]) -> Any:
        return self.worker.call(method, *arguments)

    def stream(self, method: str, arguments: tuple[Any, ...]) -> Iterator[Any]:
        yield from self.worker.call(method, *arguments)


class RayGroup(WorkerGroup):
    """One worker per GPU, each in a Ray actor."""

    def __init__(self, setup: WorkerConfig, placement: Placement) -> None:
        self.world_size, self.lost = sum(placement.ranks_per_node), False
        self.store = f"store-{uuid.uuid4().hex}" if placement.one_node else None
        self.trained: list[str] | None = None  # the names of the weights that are sent to samplers
        self.pool = RayResourcePool(placement.ranks_per_node, use_gpu=placement.gpu, max_colocate_count=1)
        self.ranks = RayWorkerGroup(
            self.pool,
            RayClassWithInitArgs(ray.remote(Rank)),
            device_name="cuda" if placement.gpu else "cpu",
            worker_env={"OMP_NUM_THREADS": str(placement.cpus_per_rank), **library_settings()},
        )
        try:
            self.start(setup, placement.cpus_per_rank)
        except BaseException:
            self.close()
            raise

    def start(self, setup: WorkerConfig, threads: int) -> None:
        self._wait(self.ranks.execute_all_async("start", setup, threads, self.store))

    def _call(self, method: Any, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._wait(self._begin(method, arguments))

    def _begin(self, method: Any, arguments: Sequence[tuple[Any, ...]], how: str = "call") -> list[Any]:
        if self.lost:
            raise RunError("a rank has died, or still waits for one that failed")
        return self.ranks.execute_all_async(how, [method] * self.world_size, list(arguments))

    def _stream(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Generator[tuple[int, Any], None, None]:
        streams = self._begin(method, arguments, "stream")
        live, ends = list(streams), [stream.completed() for stream in streams]
        while live:
            (ready,), _ = ray.wait(live)
            if (reference := next(ready, None)) is None:
                live.remove(ready)
                continue
            try:
                item = ray.get(reference)
            except ray.exceptions.RayError:
                ends[streams.index(ready)] = reference
                break
            yield streams.index(ready), item
        self._wait(ends)

    def send_weights(self, samplers: "RayGroup") -> None:
        def together(own: str, theirs: str, *args: Any) -> None:  # one wait, so that a failure on either side ends it
            self._wait(
                self._begin(own, [args] * self.world_size) + samplers._begin(theirs, [args] * samplers.world_size)
            )

        if self.trained is None:
            together("connect", "connect", self.broadcast(_meeting, self.store)[0], samplers.world_size)
            self.trained = self.broadcast("link.names")[0]
        together("link.send", "link.receive", self.trained)

    def _wait(self, calls: list[Any]) -> list[Any]:
        """Every rank's result. The first failure ends the wait, as the other ranks may be stuck in a collective."""
        results, waiting = {}, calls
        failures: dict[int, Any] = {}
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=GRACE_S if failures else None)
            if not ready:
                break
            try:
                results[ready[0]] = ray.get(ready[0])
            except ray.exceptions.RayError as error:
                failures[calls.index(ready[0])] = error
        self.lost = bool(waiting)
        for rank, failure in failures.items():  # a death explains its peers' broken connections, so it goes first
            if not isinstance(failure, ray.exceptions.RayTaskError):
                raise RunError(f"The worker of rank {rank} died. Run the same command to resume.\n{failure}")
        for rank, failure in failures.items():
            if isinstance(failure.cause, InputError | RunError | OSError | torch.OutOfMemoryError):
                raise failure.cause
            raise RunError(f"The worker of rank {rank} failed.\n{failure}")
        return [results[call] for call in calls]

    def close(self) -> None:
        for worker in self.ranks.workers:
            ray.kill(worker)
        for group in self.pool.pgs:
            ray.util.remove_placement_group(group)
