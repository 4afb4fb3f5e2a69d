"""A backend is the kernels of one kind of device. The model code calls it, and knows no device itself."""

import torch

from orarl.errors import InputError
from orarl.workers.backends.cpu import CpuBackend
from orarl.workers.backends.cuda import CudaBackend
from orarl.workers.backends.reference import Backend

BACKENDS: dict[str, type[Backend]] = {"reference": Backend, "cpu": CpuBackend, "cuda": CudaBackend}


def choose_backend(name: str, device: torch.device) -> Backend:
    """`name` is the setting `model.backend`."""
    if name not in ("auto", "reference", device.type):
        raise InputError(f"model.backend={name} does not run on this machine's {device.type}. Use auto.")
    return BACKENDS[device.type if name == "auto" else name]()
