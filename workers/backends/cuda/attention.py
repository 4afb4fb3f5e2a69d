"""Attention over a whole `Pack` in one call of flash attention.

Each segment is a sequence, whose keys are its ancestors' and then its own. Causal masking aligns at the last key.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from orarl import versions
from orarl.workers.model import attention
from orarl.workers.model.packing import Pack, Segment

WIDEST_HEAD = 256  # that flash attention takes. Those of Gemma 4's global layers are wider


class _Sequences(NamedTuple):
    """What the layers of a pass share."""

    earlier: list[Segment]  # kept by earlier passes. Their keys follow the pack's own
    keys: Tensor | None  # the place of each sequence's keys among all those; None if they lie right already
    bounds: tuple[Tensor, Tensor, int, int]  # where sequences of queries and of keys start, and the longest of each


def attend_pack(
    pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    if query.shape[-1] > WIDEST_HEAD:
        return attention.attend_pack(pack, layer, query, key, value, scale, window)
    if "sequences" not in pack.plans:
        pack.plans["sequences"] = _sequences(pack, query.device)
    sequences = pack.plans["sequences"]
    pack.share_keys_and_values(layer, key, value)

    def seen(own: Tensor, which: int) -> Tensor:
        parts = [_by_token(x) for x in (own, *(segment.state[layer][which] for segment in sequences.earlier))]
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if sequences.keys is None else joined.index_select(0, sequences.keys)

    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), **versions.varlen_attention_options()}
    output = varlen_attn(_by_token(query), seen(key, 0), seen(value, 1), *sequences.bounds, **options)
    assert isinstance(output, Tensor)
    return output[None]


def _by_token(x: Tensor) -> Tensor:  # [1, heads, T, D] -> [T, heads, D]
    return x.squeeze(0).transpose(0, 1)


def _sequences(pack: Pack, device: torch.device) -> _Sequences:
    paths = [[*segment.ancestors, segment] for segment in pack.segments]
    held = list(dict.fromkeys([*pack.segments, *(segment for path in paths for segment in path)]))
    starts = dict(zip(held, accumulate(map(len, held), initial=0), strict=False))
    keys = torch.cat([torch.arange(len(segment)) + starts[segment] for path in paths for segment in path])
    lengths = [sum(map(len, path)) for path in paths]
    of_queries, of_keys = (
        torch.tensor(bounds, dtype=torch.int32).to(device) for bounds in (pack.bounds, [0, *accumulate(lengths)])
    )
    bounds = of_queries, of_keys, max(pack.lengths), max(lengths)
    return _Sequences(held[len(paths) :], None if lengths == pack.lengths else keys.to(device), bounds)
