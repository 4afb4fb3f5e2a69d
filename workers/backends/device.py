"""The device that a rank computes on, and the type that it computes in."""

import os
import warnings
from pathlib import Path

import torch

from orarl.errors import InputError

NVIDIA_DEVICES = Path("/dev")


def check_driver() -> None:
    """Refuse to train on the CPU beside a GPU that torch cannot use."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(NVIDIA_DEVICES.glob("nvidia[0-9]*")):
        return
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:  # the node's GPUs are other jobs'
        return
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    reason = f" ({caught[0].message})" if caught else ""
    raise InputError(
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it{reason}. Update the driver, or "
        'install a torch that is built for it. To train on the CPU, set CUDA_VISIBLE_DEVICES="".'
    )


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans each new shape at length, and every decoded token has one
    return torch.device("cuda", torch.cuda.current_device())


def compute_dtype(name: str) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
