"""A backend is the kernels for one kind of device. The model code calls it, and knows no device itself."""

import torch

from orarl.errors import InputError
from orarl.workers.backends.cpu import CpuBackend
from orarl.workers.backends.cuda import CudaBackend, FlashBackend
from orarl.workers.backends.reference import Backend


def backends_for(name: str, device_type: str, dtype: torch.dtype) -> list[Backend]:
    """List the backends that the value `name` of `model.backend` allows on this device, fastest first."""
    if name not in ("auto", "reference", device_type):
        raise InputError(f"model.backend={name} does not run on this machine's {device_type}. Use auto.")
    if name == "reference":
        return [Backend()]
    if device_type == "cpu":
        return [CpuBackend()]

    cuda_class = CudaBackend if dtype == torch.float32 else FlashBackend
    if name == "auto":
        return [cuda_class(compiles=True), cuda_class(compiles=False), Backend()]
    return [cuda_class(compiles=True)]
