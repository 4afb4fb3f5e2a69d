"""Count the operations on one kind of device, and the bytes that their results hold."""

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
    """What a kernel allocates and frees within itself is not seen."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type, self.kernels, self.held, self.peak = device_type, 0, 0, 0
        self.sizes: dict[int, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on the local part
        result = self.run(operation, args, kwargs or {})
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        tensors = [x for x in leaves if type(x) is Tensor and x.device.type == self.device_type and not x.is_sparse]
        self.kernels += bool(tensors) and not operation.is_view and "empty" not in operation.__name__
        for tensor in tensors:
            self.note(tensor.untyped_storage())
        return result

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operation(*args, **kwargs)

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.held += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _forget(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.held
        return peak

    @contextmanager
    def watching(self) -> Iterator["Tally"]:
        """Also the storages that FSDP2 empties and fills again."""

        def resize(storage: torch.UntypedStorage, size: int, plain: Any = torch.UntypedStorage.resize_) -> None:
            plain(storage, size)
            self.note(storage)

        with patch.object(torch.UntypedStorage, "resize_", resize), self:
            yield self
