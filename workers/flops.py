"""Count a rank's tokens, floating-point operations and peak memory in a step, for the `perf/` metrics."""

import resource
import sys
import time
from collections.abc import Container, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.types import Prompt
from orarl.workers.backends import Backend, backends_for
from orarl.workers.memory.shape import ModelShape

# FLOP/s in bfloat16 without sparsity, as their maker gives them. The first name that a card's name contains counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}

# Any other device is timed on square matrices, at least twice and then until either limit is reached.
GPU_MATRIX_SIZE = 4096
CPU_MATRIX_SIZE = 512
MAX_TIMINGS = 20
MAX_TIMING_S = 0.1


class Usage(NamedTuple):
    """What one rank did in one step."""

    tokens: int
    busy_seconds: float  # what its operations would take at the device's peak rate
    peak_bytes: float


class FlopsCounter:
    """Counts the model FLOPs of sampling and of the update. Recomputation and scoring without gradient do not count."""

    def __init__(self, shape: ModelShape, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        self.device = device
        self.peak_flops = peak_flops(backend.name, device, dtype)
        self.tokens = 0
        self.flops = 0.0
        self.peak_bytes = 0.0

    def count(
        self, prompts: Sequence[Prompt], response_lengths: Sequence[int], trained: bool, kept: Container[Prompt] = ()
    ) -> None:
        """Count rows. A prompt counts once, and so does a long prefix that several prompts share.

        `trained` adds the backward pass. The forward pass of the `kept` prompts is left out, as the rollout made it.
        """
        shape = self.shape
        for group in find_prefix_groups(prompts):
            for position, prompt in enumerate(group.prompts):
                shared = group.prefix_length if position else 0
                tokens = prompt.length - shared
                pairs = tokens * (shared + tokens / 2)
                self.flops += self._flops(tokens, pairs, shape.active, forward=prompt not in kept, backward=trained)
                self.tokens += prompt.length

        weights = shape.active + shape.vocabulary * shape.hidden  # the head runs on responses only
        for prompt, tokens in zip(prompts, response_lengths, strict=True):
            pairs = tokens * (prompt.length + tokens / 2)
            self.flops += self._flops(tokens, pairs, weights, forward=True, backward=trained)
            self.tokens += tokens

    def note_peak(self, unmapped: float = 0) -> None:
        """Record the peak memory so far. vLLM has given back `unmapped` bytes, which torch still counts."""
        if self.device.type == "cuda":
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated() - unmapped)
            torch.cuda.reset_peak_memory_stats()
        else:
            bytes_per_unit = 1 if sys.platform == "darwin" else 1024
            self.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit

    def take(self) -> Usage:
        """Return the counts, and start again from zero."""
        usage = Usage(self.tokens, self.flops / self.peak_flops, self.peak_bytes)
        self.tokens = 0
        self.flops = 0.0
        self.peak_bytes = 0.0
        return usage

    def _flops(self, tokens: int, query_key_pairs: float, weights: int, *, forward: bool, backward: bool) -> float:
        shape = self.shape
        matmuls = 2 * tokens * weights
        attention = 4 * query_key_pairs * shape.query_width * shape.attention_layers
        total = 0.0
        if forward:
            total += matmuls + attention
        if backward:  # it computes the gradients of all inputs, and of the weights that train
            total += (1 + shape.trainable / shape.parameters) * matmuls + 2 * attention
        return total


@cache
def peak_flops(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's FLOP/s: its maker's figure if we know the card, and else the best of a few timings."""
    if device.type == "cuda" and dtype != torch.float32:
        for card, flops in PEAK_FLOPS.items():
            if card in torch.cuda.get_device_name(device):
                return flops
    return _time_matmul(backend, device, dtype)


@torch.no_grad()
def _time_matmul(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    size = GPU_MATRIX_SIZE if device.type == "cuda" else CPU_MATRIX_SIZE
    layer = nn.utils.skip_init(nn.Linear, size, size, bias=False, device=device, dtype=dtype)
    backends_for(backend, device.type, dtype)[0].prepare(layer)
    layer.weight.fill_(1)
    timings: list[float] = []
    while len(timings) < 2 or (len(timings) < MAX_TIMINGS and sum(timings) < MAX_TIMING_S):
        start = time.perf_counter()
        layer(layer.weight)[0, 0].item()  # `item` waits for the device
        timings.append(time.perf_counter() - start)
    return 2 * size**3 / min(timings)
