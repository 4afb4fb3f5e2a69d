"""A backend is the kernels for one kind of device. The model code calls it, and knows no device itself."""

import torch

from orarl.errors import InputError
from orarl.workers.backends.cpu import CpuBackend
from orarl.workers.backends.cuda import CudaBackend, FlashBackend
from orarl.workers.backends.device import gpu_has_bfloat16
from orarl.workers.backends.reference import Backend


def backends_for(name: str, device_type: str, dtype: torch.dtype) -> list[Backend]:
    """List the backends that the value `name` of `model.backend` allows on this device, fastest first."""
    if name not in ("auto", "reference", device_type):
        raise InputError(f"model.backend={name} does not run on this machine's {device_type}. Use auto.")
    if name == "reference":
        return [Backend()]
    if device_type == "cpu":
        return [Backend() if dtype == torch.float16 else CpuBackend()]

    is_old_card = torch.cuda.is_available() and not gpu_has_bfloat16()
    cuda_class = CudaBackend if dtype == torch.float32 or is_old_card else FlashBackend
    if name == "auto":
        return [cuda_class(compiles=True), cuda_class(compiles=False), Backend()]
    return [cuda_class(compiles=True)]
