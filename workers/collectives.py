"""The process group through which ranks sum their gradients."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"


def join_on_loopback(store: dist.Store, rank: int, world_size: int, timeout: timedelta | None = None) -> None:
    """For ranks on one node. The ports of gloo, NCCL and vLLM ask for no token, so nobody else may reach them."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface, VLLM_HOST_IP="127.0.0.1")
    dist.init_process_group(backend(), store=store, rank=rank, world_size=world_size, timeout=timeout)
