"""A graph for the CPU with the rules of a CUDA graph: a replay runs the recorded operations, and none of the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orarl.workers.backends import Backend

HOST_READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero")


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation._opname in HOST_READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result


class GraphBackend(Backend):
    """Decodes as the `cuda` backend does, and counts its captures and replays."""

    check_every = 8
    decode_width_multiple = 4

    def __init__(self):
        self.captures = 0
        self.replays = 0

    def graph_capture(self):
        return self._capture

    def _capture(self, function):
        self.captures += 1
        with _Recorder() as recorder:
            output = function()
        for tensor, before in reversed(recorder.overwritten):  # A capture runs nothing.
            tensor.copy_(before)

        def replay():
            self.replays += 1
            for operation, args, kwargs, recorded in recorder.operations:
                for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            return output

        return replay
