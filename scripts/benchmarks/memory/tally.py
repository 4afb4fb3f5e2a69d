"""Count the bytes that tensors hold on one kind of device."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tally(TorchDispatchMode):
    """Sees the result of every torch operation. What a kernel allocates and frees within itself is not seen."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.held_bytes = 0
        self.peak_bytes = 0
        self.storage_bytes: dict[int, int] = {}  # of each live storage, by its id

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local shard
        result = operation(*args, **kwargs or {})
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        tensors = [leaf for leaf in leaves if self._is_counted(leaf)]
        for tensor in tensors:
            self.track(tensor.untyped_storage())
        return result

    def track(self, storage: torch.UntypedStorage) -> None:
        """Count a storage at its current size, until it is freed."""
        key = id(storage)
        if key not in self.storage_bytes:
            weakref.finalize(storage, self._forget, key)
        self.held_bytes += storage.nbytes() - self.storage_bytes.get(key, 0)
        self.storage_bytes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)

    def take_peak(self) -> int:
        """Return the peak bytes since the last call."""
        peak = self.peak_bytes
        self.peak_bytes = self.held_bytes
        return peak

    @contextmanager
    def watching(self) -> Iterator["Tally"]:
        """Count inside the block. This includes the storages that FSDP2 empties and fills again."""
        resize = torch.UntypedStorage.resize_

        def resize_and_track(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self.track(storage)

        with patch.object(torch.UntypedStorage, "resize_", resize_and_track), self:
            yield self

    def _is_counted(self, value: Any) -> bool:
        return type(value) is Tensor and value.device.type == self.device_type and not value.is_sparse

    def _forget(self, key: int) -> None:
        self.held_bytes -= self.storage_bytes.pop(key)
