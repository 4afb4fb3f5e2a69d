"""Start a private Ray or join one, and find room on it for the ranks."""

import importlib
import logging
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from orarl.errors import InputError
from orarl.runtime.process import poll, stop_signals_held
from orarl.workers.settings import WorkersConfig


class Placement(NamedTuple):
    """Where the ranks run, and what each one gets."""

    ranks_per_node: list[int]
    cpus_per_rank: int
    gpu: bool
    one_node: bool  # whether all that a rank talks to is sure to be on its own node

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    def split(self, count: int) -> tuple["Placement", "Placement"]:
        """The rest, and `count` ranks: whole nodes, or equally many from each."""
        nodes, each = len(self.ranks_per_node), self.ranks_per_node[0]
        if count % each == 0:
            parts = [each] * (nodes - count // each), [each] * (count // each)
        elif count % nodes == 0:
            parts = [each - count // nodes] * nodes, [count // nodes] * nodes
        else:
            raise InputError(f"workers.sampler_ranks={count} must be a multiple of {nodes} nodes, or of {each} ranks.")
        import ray

        whole = self._replace(one_node=sum(node["Alive"] for node in ray.nodes()) == 1)  # Ray places each part anew
        return whole._replace(ranks_per_node=parts[0]), whole._replace(ranks_per_node=parts[1])


def allotted_cpus() -> int:
    """The CPUs that this job may use, which under SLURM can be fewer than the process could run on."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, int(os.environ.get("SLURM_CPUS_ON_NODE", visible)))


def short_temp_dir() -> str:
    """A new private folder. Ray puts sockets in it, and a socket's path has at most 107 bytes."""
    return tempfile.mkdtemp(prefix="ray", dir=None if len(tempfile.gettempdir()) <= 20 else "/tmp")


def require_token() -> None:
    """Ray's ports run code for whoever reaches them, so a Ray that we start asks for a token."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if "RAY_AUTH_MODE" not in os.environ:
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    core = importlib.import_module("ray._raylet")

    if not hasattr(core, "AuthenticationTokenLoader"):
        raise InputError('This Ray has no token authentication. Run: pip install "ray[default]>=2.52"')
    core.Config.initialize("")  # Ray reads its variables on import, which the user's code may already have caused
    core.AuthenticationTokenLoader.instance().reset_cache()


def _start_private(temp_dir: str) -> None:
    """On this node's loopback address only."""
    import ray

    require_token()
    with patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"), stop_signals_held():
        ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # what that variable sets on import, on any system
        options = {"num_cpus": allotted_cpus(), "include_dashboard": False, "logging_level": logging.ERROR}
        ray.init("local", _temp_dir=temp_dir, **options)


@contextmanager
def connect(config: WorkersConfig) -> Iterator[Placement]:
    """Afterwards a private Ray is stopped, and a joined one is left running."""
    import ray

    temp_dir = None
    connects = not ray.is_initialized()
    try:
        if connects and config.address is None:
            temp_dir = short_temp_dir()
            _start_private(temp_dir)
        elif connects:
            _join(config.address or "")
        yield _place(config.world_size)
    finally:
        if connects:
            ray.shutdown()
        if temp_dir:
            shutil.rmtree(temp_dir, ignore_errors=True)


def _join(address: str) -> None:
    import ray

    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would keep trying for minutes
            socket.create_connection((host.split("//")[-1].strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise InputError(f"workers.address={address}: cannot join Ray there ({error}). Check `ray status`.") from error


def _place(world_size: int | None) -> Placement:
    import ray

    gpu = ray.cluster_resources().get("GPU", 0) > 0
    unit, total = ("GPU", "GPUs") if gpu else ("CPU", "CPUs")

    def look() -> tuple[list[dict[str, float]], list[int], int]:
        nodes = [n for n in ray._private.state.available_resources_per_node().values() if n.get(unit, 0) >= 1]
        nodes.sort(key=lambda node: -node[unit])
        room = [int(min(node[unit], node.get("CPU", 0))) for node in nodes]
        return nodes, room, world_size or max(1, int(ray.cluster_resources()["GPU"]) if gpu else len(nodes))

    # The last job's actors may still be giving their share back.
    nodes, room, wanted = poll(look, lambda seen: not sum(seen[1]) < seen[2] <= ray.cluster_resources().get(unit, 0), 5)
    if wanted > sum(room):
        raise InputError(
            f"workers.world_size={wanted} needs {wanted} {total}{' with a CPU each' * gpu}, but the cluster has "
            f"{sum(room)} free. Lower it or add nodes."
        )
    for count in range(1, len(nodes) + 1):  # verl needs equally many ranks on each node that it uses
        if wanted % count == 0 and room[count - 1] >= wanted // count:
            cpus = min(int(node["CPU"]) for node in nodes[:count]) // (wanted // count)
            return Placement([wanted // count] * count, cpus, gpu, count == 1)
    raise InputError(f"workers.world_size={wanted} cannot be spread evenly over nodes with room for {room}.")
