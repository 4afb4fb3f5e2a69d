"""The process groups through which ranks sum their gradients and send their weights."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Rendezvous = str | tuple[str, int]  # where ranks find each other: a file on their one node, or a host and a port


def backend() -> str:
    """Return the backend for `init_process_group`. Tensors on the host need gloo even where there are GPUs."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def join_on_loopback(store: dist.Store, rank: int, world_size: int, timeout: timedelta | None = None) -> None:
    """Join the default process group of ranks that share one node, on the loopback interface only.

    The ports of gloo, NCCL and vLLM ask for no authentication, so no other machine may reach them.
    """
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface, VLLM_HOST_IP="127.0.0.1")
    dist.init_process_group(backend(), store=store, rank=rank, world_size=world_size, timeout=timeout)


def side_group(rendezvous: Rendezvous, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """Return a process group of ranks from different worlds. Each keeps its default group, for FSDP2 and vLLM."""
    store: dist.Store
    if isinstance(rendezvous, str):
        store = dist.FileStore(rendezvous, size)
    else:
        host, port = rendezvous
        store = dist.TCPStore(host, port, timeout=timeout)
    group_class: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    return group_class(dist.PrefixStore("orarl", store), rank, size, timeout)
