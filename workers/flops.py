"""How much a rank did in a step, and how much of its device that took."""

import resource
import sys
import time
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from orarl.workers.backends import Backend, backends_for
from orarl.workers.memory.shape import Shape

# Operations per second in bfloat16, by their makers, without sparsity.
CARDS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class Usage(NamedTuple):
    """Of one rank, in one step."""

    tokens: int
    busy_seconds: float  # what its operations would take at the device's top rate
    peak_bytes: float


class FlopsCounter:
    """Counts the passes of sampling and of the update, and nothing that is recomputed or only scored."""

    def __init__(self, shape: Shape, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self.shape, self.device, self.rate = shape, device, top_rate(backend.name, device, dtype)
        self.tokens, self.operations, self.peak = 0, 0.0, 0.0

    def count(self, prompt: int, replies: Iterable[int], trained: bool = False, prompt_is_kept: bool = False) -> None:
        """One prompt with its replies, by their lengths."""
        shape, lengths = self.shape, list(replies)
        backward = 1 + shape.trainable / shape.parameters  # to the inputs, and to the weights that train

        def operations(tokens: int, pairs: float, weights: int, forward: bool) -> float:
            products, attention = 2 * tokens * weights, 4 * pairs * shape.queries * shape.attention_layers
            return forward * (products + attention) + trained * (backward * products + 2 * attention)

        pairs = sum(length * (prompt + length / 2) for length in lengths)
        self.operations += operations(prompt, prompt**2 / 2, shape.active, not prompt_is_kept)
        self.operations += operations(sum(lengths), pairs, shape.active + shape.vocabulary * shape.hidden, True)
        self.tokens += prompt + sum(lengths)

    def note_peak(self, unmapped: float = 0) -> None:
        """`unmapped` is what a sleeping engine has given back to the card, and torch still counts."""
        if self.device.type == "cuda":
            self.peak = max(self.peak, torch.cuda.max_memory_allocated() - unmapped)
            torch.cuda.reset_peak_memory_stats()
        else:
            self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def take(self) -> Usage:
        usage = Usage(self.tokens, self.operations / self.rate, self.peak)
        self.tokens, self.operations, self.peak = 0, 0.0, 0.0
        return usage


@cache
@torch.no_grad()
def top_rate(backend: str, device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second: the maker's figure for a card that we know, else the best of a few large products."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if dtype == torch.bfloat16 and (known := [rate for card, rate in CARDS.items() if card in name]):
        return known[0]
    side, times = 4096 if name else 512, list[float]()
    layer = nn.utils.skip_init(nn.Linear, side, side, bias=False, device=device, dtype=dtype)
    backends_for(backend, device.type, dtype)[0].prepare(layer)
    layer.weight.fill_(1)
    while len(times) < 2 or (len(times) < 20 and sum(times) < 0.1):
        start = time.perf_counter()
        layer(layer.weight)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
