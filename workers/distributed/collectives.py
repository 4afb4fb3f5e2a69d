"""The process groups through which ranks sum their gradients, and send their weights."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Rendezvous = str | tuple[str, int]  # where ranks find each other: a file on their one node, or a host and a port


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def join_on_loopback(store: dist.Store, rank: int, world_size: int, timeout: timedelta | None = None) -> None:
    """For ranks on one node. The ports of gloo, NCCL and vLLM ask for no token, so nobody else may reach them."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface, VLLM_HOST_IP="127.0.0.1")
    dist.init_process_group(backend(), store=store, rank=rank, world_size=world_size, timeout=timeout)


def side_group(meeting: Rendezvous, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """A group of ranks from different worlds. Each keeps its own default group, which FSDP2 and vLLM need."""
    store = dist.FileStore(meeting, size) if isinstance(meeting, str) else dist.TCPStore(*meeting, timeout=timeout)
    kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    return kind(dist.PrefixStore("orarl", store), rank, size, timeout)
