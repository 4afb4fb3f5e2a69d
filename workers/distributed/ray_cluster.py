"""Start a private Ray cluster or join an existing one, and find room on it for the ranks.

Ray is imported inside the functions, because a job with `workers=local` imports this module too.
"""

import importlib
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from orarl.errors import InputError
from orarl.runtime.polling import poll
from orarl.runtime.process import allotted_cpus
from orarl.runtime.subprocesses import stop_signals_held
from orarl.workers.settings import WorkersConfig

MAX_TEMP_ROOT_LENGTH = 20  # Ray puts sockets under its folder, and a socket's path has at most 107 bytes
CONNECT_TIMEOUT_S = 10
RELEASE_TIMEOUT_S = 5  # how long the last job's actors may take to give their resources back

Resources = dict[str, float]  # such as {"CPU": 8.0, "GPU": 1.0}


class Placement(NamedTuple):
    """Where the ranks run, and what each one gets."""

    ranks_per_node: list[int]  # all equal, as verl requires
    cpus_per_rank: int
    gpu: bool
    one_node: bool  # whether everything that a rank talks to is sure to be on the same node

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return sum(self.ranks_per_node)

    def split(self, sampler_ranks: int) -> tuple["Placement", "Placement"]:
        """Return the placements of the actors and of the samplers, which get whole nodes or an equal part of each."""
        import ray

        nodes = len(self.ranks_per_node)
        per_node = self.ranks_per_node[0]
        if sampler_ranks % per_node == 0:
            sampler_nodes = sampler_ranks // per_node
            actors = [per_node] * (nodes - sampler_nodes)
            samplers = [per_node] * sampler_nodes
        elif sampler_ranks % nodes == 0:
            samplers_per_node = sampler_ranks // nodes
            actors = [per_node - samplers_per_node] * nodes
            samplers = [samplers_per_node] * nodes
        else:
            raise InputError(
                f"workers.sampler_ranks={sampler_ranks} must be a multiple of {nodes} nodes, or of {per_node} ranks."
            )
        # Ray places the two groups separately, so they are sure to share a node only if the cluster has no other.
        one_node = sum(node["Alive"] for node in ray.nodes()) == 1
        return (
            self._replace(ranks_per_node=actors, one_node=one_node),
            self._replace(ranks_per_node=samplers, one_node=one_node),
        )


@contextmanager
def connect(config: WorkersConfig) -> Iterator[Placement]:
    """Connect to Ray, and yield where the ranks go. Afterwards a private cluster stops, and a joined one goes on.

    If the caller has already called `ray.init`, that connection is used and left open.
    """
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            if config.address is None:
                temp_dir = short_temp_dir()
                stack.callback(shutil.rmtree, temp_dir, ignore_errors=True)
                stack.callback(ray.shutdown)
                _start_private_cluster(temp_dir)
            else:
                stack.callback(ray.shutdown)
                _join_cluster(config.address)
        yield place_ranks(config.world_size)


def place_ranks(world_size: int | None) -> Placement:
    """Spread the ranks evenly over as few nodes as possible. By default there is one for each GPU, or for each node."""
    import ray

    has_gpus = ray.cluster_resources().get("GPU", 0) > 0
    unit = "GPU" if has_gpus else "CPU"
    capacity = int(ray.cluster_resources().get(unit, 0))

    def ranks_wanted(nodes: list[Resources]) -> int:
        return world_size or max(1, capacity if has_gpus else len(nodes))

    def is_settled(nodes: list[Resources]) -> bool:
        """Say whether the ranks fit now, or never could."""
        wanted = ranks_wanted(nodes)
        return wanted <= sum(_free_ranks(nodes, unit)) or wanted > capacity

    nodes = poll(lambda: _free_nodes(unit), is_settled, RELEASE_TIMEOUT_S)
    wanted = ranks_wanted(nodes)
    free_ranks = _free_ranks(nodes, unit)
    if wanted > sum(free_ranks):
        needed = f"{wanted} GPUs with a CPU each" if has_gpus else f"{wanted} CPUs"
        raise InputError(
            f"workers.world_size={wanted} needs {needed}, but the cluster has {sum(free_ranks)} free. "
            "Lower it or add nodes."
        )
    for node_count in range(1, len(nodes) + 1):
        per_node, remainder = divmod(wanted, node_count)
        if remainder == 0 and free_ranks[node_count - 1] >= per_node:
            node_cpus = min(int(node["CPU"]) for node in nodes[:node_count])
            return Placement([per_node] * node_count, node_cpus // per_node, gpu=has_gpus, one_node=node_count == 1)
    raise InputError(f"workers.world_size={wanted} cannot be spread evenly over nodes with room for {free_ranks}.")


def short_temp_dir() -> str:
    """Create a private folder whose path is short enough for Ray's sockets."""
    root = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="ray", dir=root if len(root) <= MAX_TEMP_ROOT_LENGTH else "/tmp")


def require_token() -> None:
    """Make any Ray that this process starts ask for a token, as Ray's ports run code for whoever reaches them."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if "RAY_AUTH_MODE" not in os.environ:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray reads these variables on import, which may have happened already. Only its core can read them again.
    core = importlib.import_module("ray._raylet")
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


def _start_private_cluster(temp_dir: str) -> None:
    """Start Ray on this node's loopback address only."""
    import ray

    require_token()
    environment = dict(os.environ)
    # Despite its name, this variable decides on any system whether Ray listens beyond loopback. Ray's child processes
    # read it from the environment, and this process has read it on import.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        with stop_signals_held():
            ray.init(
                "local",
                num_cpus=allotted_cpus(),
                include_dashboard=False,
                logging_level=logging.ERROR,
                _temp_dir=temp_dir,
            )
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _join_cluster(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if port.isdigit():  # if nothing listens there, Ray itself would keep trying for minutes
            host = host.split("//")[-1].strip("[]")
            socket.create_connection((host, int(port)), timeout=CONNECT_TIMEOUT_S).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"workers.address={address}: cannot join Ray there ({error}). Check `ray status`.") from error


def _free_nodes(unit: str) -> list[Resources]:
    """Return the free resources of each node that has at least one `unit`, the node with the most first."""
    import ray

    nodes = ray._private.state.available_resources_per_node().values()  # the public function only gives their sum
    return sorted((node for node in nodes if node.get(unit, 0) >= 1), key=lambda node: -node[unit])


def _free_ranks(nodes: list[Resources], unit: str) -> list[int]:
    """Return how many ranks each node has room for. A rank needs one `unit` and one CPU."""
    return [int(min(node[unit], node.get("CPU", 0))) for node in nodes]
