"""Start the workers, in this process or on Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from orarl.workers.distributed import ray_cluster
from orarl.workers.group import LocalGroup, WorkerGroup
from orarl.workers.worker_config import WorkerConfig


class Workers(NamedTuple):
    """The worker groups of a job."""

    actors: WorkerGroup  # they train, and also sample unless there are samplers
    samplers: WorkerGroup | None  # the ranks of `workers.sampler_ranks`, which only sample


@contextmanager
def start_workers(config: WorkerConfig, check_world_size: Callable[[int], None]) -> Iterator[Workers]:
    """Start the workers, and stop them when the block ends.

    Under Ray, the world size is known only once the cluster is. `check_world_size` gets it before any model is loaded,
    and may raise an error.
    """
    with ExitStack() as stack:
        if config.workers.name == "local":
            yield Workers(stack.enter_context(closing(LocalGroup(config))), samplers=None)
            return

        placement = stack.enter_context(ray_cluster.connect(config.workers))
        check_world_size(placement.world_size)
        from orarl.workers.distributed.ray_group import RayGroup  # it imports Ray, which takes seconds

        if not (config.trains and config.workers.sampler_ranks):
            yield Workers(stack.enter_context(closing(RayGroup(config, placement))), samplers=None)
            return

        actor_placement, sampler_placement = placement.split(config.workers.sampler_ranks)
        actors = stack.enter_context(closing(RayGroup(config, actor_placement)))
        samplers = stack.enter_context(closing(RayGroup(config.for_samplers(), sampler_placement)))
        yield Workers(actors, samplers)
