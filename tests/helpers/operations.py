"""A record of the torch operations that some code runs, and of the memory that they hold."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperationLog(TorchDispatchMode):
    """Records the name of each operation, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.peak_bytes = 0
        self._bytes_by_storage = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.append(operation.__name__.partition(".")[0])
        if isinstance(result, torch.Tensor):
            self._track(result.untyped_storage())
        return result

    def _track(self, storage):
        if id(storage) in self._bytes_by_storage:
            return
        self._bytes_by_storage[id(storage)] = storage.nbytes()
        weakref.finalize(storage, self._bytes_by_storage.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_storage.values()))
