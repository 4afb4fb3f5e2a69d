"""Attention over a whole `Pack` in one call of variable-length flash attention.

Each segment is one sequence of that call. Its queries are its own tokens, and its keys are its ancestors' and then its
own. The kernel aligns its causal mask at the last key, so no mask is needed. For a prompt with two responses:

    queries   p0 p1 p2 | a0          | b0 b1             query_bounds   0 3 4 6
    keys      p0 p1 p2 | p0 p1 p2 a0 | p0 p1 p2 b0 b1    key_bounds     0 3 7 12
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from orarl import versions
from orarl.workers.model.packing import Pack, Segment, count_tokens, distinct_segments
from orarl.workers.model.transfer import to_device

MAX_HEAD_SIZE = 256  # that flash attention takes. The heads of Gemma 4's global layers are wider
UNLIMITED_WINDOW = -1


class _Sequences(NamedTuple):
    """How a pack is laid out for the kernel. All layers of a forward pass share it."""

    prefilled: list[Segment]  # the ancestors outside the pack, whose keys are put after the pack's
    key_indices: Tensor | None  # gathers every sequence's keys from all of those; None if they are already in place
    query_bounds: Tensor  # the kernel's `cu_seqlens`
    key_bounds: Tensor
    max_queries: int  # of one sequence
    max_keys: int


def attend_pack(
    pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:  # [1, T, heads, D]
    """Compute `Backend.attend_pack` in one kernel call."""
    sequences = pack.cached(_Sequences, partial(_lay_out_sequences, pack, query.device))
    states = pack.record_keys_and_values(layer, key, value)
    prefilled_states = [states[segment] for segment in sequences.prefilled]
    keys = _gather_tokens([key, *(state.keys for state in prefilled_states)], sequences.key_indices)
    values = _gather_tokens([value, *(state.values for state in prefilled_states)], sequences.key_indices)

    tokens_to_the_left = window - 1 if window else UNLIMITED_WINDOW
    output = varlen_attn(
        _tokens_first(query),
        keys,
        values,
        sequences.query_bounds,
        sequences.key_bounds,
        sequences.max_queries,
        sequences.max_keys,
        scale=scale,
        window_size=(tokens_to_the_left, 0),
        **versions.varlen_attention_options(),
    )
    assert isinstance(output, Tensor)
    return output[None]


def _tokens_first(states: Tensor) -> Tensor:  # [1, heads, T, D] -> [T, heads, D]
    return states.squeeze(0).transpose(0, 1)


def _gather_tokens(parts: Sequence[Tensor], indices: Tensor | None) -> Tensor:
    """Join tensors of [1, heads, tokens, D] by token, and pick `indices` from them. Needless copies are skipped."""
    by_token = [_tokens_first(part) for part in parts]
    joined = torch.cat(by_token) if len(by_token) > 1 else by_token[0]
    return joined if indices is None else joined.index_select(0, indices)


def _lay_out_sequences(pack: Pack, device: torch.device) -> _Sequences:
    paths = [segment.path for segment in pack.segments]
    all_segments = distinct_segments([pack.segments, *paths])  # the pack's, and then the prefilled ones
    offsets = dict(zip(all_segments, accumulate(map(len, all_segments), initial=0), strict=False))

    key_lengths = [count_tokens(path) for path in paths]
    key_indices = None
    if key_lengths != pack.lengths:  # some segment has a parent
        ranges = []
        for path in paths:
            ranges += [torch.arange(len(segment)) + offsets[segment] for segment in path]
        key_indices = to_device(torch.cat(ranges), device)

    return _Sequences(
        prefilled=all_segments[len(pack.segments) :],
        key_indices=key_indices,
        query_bounds=to_device(torch.tensor(pack.bounds, dtype=torch.int32), device),
        key_bounds=to_device(torch.tensor(list(accumulate(key_lengths, initial=0)), dtype=torch.int32), device),
        max_queries=max(pack.lengths),
        max_keys=max(key_lengths),
    )
