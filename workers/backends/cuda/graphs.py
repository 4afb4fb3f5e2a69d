"""Capture decode steps in CUDA graphs, and apply LoRA adapters in them with as few kernels as can be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.decoders import Replay


class GraphCapture:
    """Captures one graph after another. All take their memory from one pool, which is freed with this object."""

    def __init__(self) -> None:
        self.last_graph: torch.cuda.CUDAGraph | None = None  # it keeps the pool alive

    def __call__(self, function: Callable[[], Tensor]) -> Replay:
        # `torch.cuda.graph` would also wait for the card and empty the allocator's cache, many times in a rollout.
        graph = torch.cuda.CUDAGraph()
        pool = self.last_graph.pool() if self.last_graph else None
        with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may load media meanwhile
            try:
                output = function()
            finally:
                graph.capture_end()
        self.last_graph = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Return the one stream that captures, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def fused_adapters(layers: Sequence[Any]) -> Iterator[None]:
    """Inside, each of these LoRA layers adds its adapter in two kernels, where peft takes four.

    Merging it into the weights would take none, but 16 bits round most of a young adapter away.
    """
    for layer in layers:
        layer.forward = partial(_forward_with_adapter, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward_with_adapter(layer: Any, inputs: Tensor) -> Tensor:
    (name,) = layer.active_adapters
    outputs = layer.base_layer(inputs)
    reduced = F.linear(inputs.flatten(0, -2), layer.lora_A[name].weight)
    outputs.view(len(reduced), -1).addmm_(reduced, layer.lora_B[name].weight.T, alpha=layer.scaling[name])
    return outputs
