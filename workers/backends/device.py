"""The device that a rank computes on, and the dtype that it computes in."""

import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from orarl.errors import InputError
from orarl.models.family import overflows_float16

NVIDIA_DEVICES = Path("/dev")


def check_driver() -> None:
    """Refuse to train on the CPU beside a GPU that torch cannot use."""
    if not _has_nvidia_gpu():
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


def _has_nvidia_gpu() -> bool:
    """Return whether the machine has a GPU that this process is meant to use, without asking torch."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in ("", "-1"):
        return False
    if visible_devices is None and "SLURM_JOB_ID" in os.environ:
        return False  # the node's GPUs belong to other jobs
    return any(NVIDIA_DEVICES.glob("nvidia[0-9]*"))


def choose_device() -> torch.device:
    """Return the current GPU, or the CPU if there is none. On a GPU, this also turns off cuDNN's attention."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    _check_capability()
    # cuDNN takes long to plan for each new shape, and every decode step has a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", torch.cuda.current_device())


def _check_capability() -> None:
    """Refuse a card that is older than all that this build of torch has kernels for."""
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built_for and 10 * major + minor < min(built_for):
        raise InputError(
            f"The {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and torch {torch.__version__} "
            f"needs {min(built_for) / 10} or more. Install a torch that is built for CUDA 12.6, or set "
            'CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )


def visible_gpus() -> int:
    """Return the number of GPUs that this process may use, without taking memory on any."""
    return torch.cuda.device_count()


def compute_dtype(name: str, model_config: Any) -> torch.dtype:
    """Return the dtype for a value of `model.dtype`. `auto` is the fastest that suits the device and the model."""
    if name != "auto":
        return getattr(torch, name)
    if not torch.cuda.is_available():
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    if gpu_has_bfloat16():
        return torch.bfloat16
    return torch.float32 if overflows_float16(model_config) else torch.float16


def gpu_has_bfloat16() -> bool:
    """Return whether the card multiplies in bfloat16. Those that do, from Ampere on, also have flash attention."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16() -> bool:
    """Return whether the processor multiplies in bfloat16, as AMD's do from Zen 4 and Xeons from Sapphire Rapids."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def device_name(device: torch.device) -> str:
    """Return the device's name, as it reads in a sentence."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
