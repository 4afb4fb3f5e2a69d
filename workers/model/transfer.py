"""Send small tensors to a device without waiting for it."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a host tensor on the device. A plain `to` would wait until a GPU has done all its queued work."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def indices_on(values: list, device: torch.device) -> Tensor:
    """Return a list of integers, or nested ones, as a tensor on the device."""
    return to_device(torch.tensor(values, dtype=torch.long), device)
