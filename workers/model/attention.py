"""Attention over a `Pack`, with no T x T mask. Registered with transformers, which then leaves masking to us."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from orarl.workers.model.packing import Pack, Segment

IMPLEMENTATION = "orarl"
QUERY_BLOCK = 256  # a mask never has more rows than this


def window_of(module: nn.Module) -> int | None:
    """How many tokens, its own included, a query of this layer sees; None is all."""
    config: Any = module.config
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, kv heads, T, D]
    value: Tensor,
    attention_mask: None,
    *,
    layout: Any,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:  # [1, T, heads, D]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = attend_pack if isinstance(layout, Pack) else type(layout).attend
    layer: Any = module.layer_idx
    return attend(layout, layer, query, key, value, scale, window_of(module)), None


AttentionInterface.register(IMPLEMENTATION, attention)


def has_fused_kernels(query: Tensor) -> bool:
    """Whether SDPA can do causal attention over a prefix without being given a mask."""
    return query.is_cuda


def attend_pack(
    pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    states = pack.share(layer, list(zip(key.split(pack.lengths, 2), value.split(pack.lengths, 2), strict=True)))
    fused = has_fused_kernels(query)
    runs = list(_runs(pack.segments, 0 if fused else QUERY_BLOCK))
    outputs = []
    for run, queries in zip(runs, query.split([sum(map(len, run)) for run in runs], 2), strict=True):
        seen = [states[segment] for segment in (*run[0].ancestors, *run)]
        keys, values = (torch.cat(parts, 2) if len(parts) > 1 else parts[0] for parts in zip(*seen, strict=True))
        if fused:  # of CUDA's fused kernels only flash takes grouped heads
            keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
        past, total = run[0].start, keys.shape[2]
        unbounded = window is None or window >= total
        if unbounded and past == 0:
            outputs.append(_sdpa(queries, keys, values, scale, is_causal=True))
        elif unbounded and fused:
            outputs.append(_sdpa(queries, keys, values, scale, attn_mask=causal_lower_right(total - past, total)))
        else:
            for index, block in enumerate(queries.split(QUERY_BLOCK, 2)):
                begin = past + index * QUERY_BLOCK
                first, end = max(0, begin + 1 - (window or total)), begin + block.shape[2]
                lengths = tuple(map(len, run)) if len(run) > 1 else (block.shape[2],)
                mask = _mask(pack, begin - first, lengths, window, query)
                outputs.append(_sdpa(block, _cut(keys, first, end), _cut(values, first, end), scale, attn_mask=mask))
    return torch.cat(outputs, 1)


def _runs(segments: Sequence[Segment], limit: int) -> Iterator[list[Segment]]:
    """Short responses to one prompt, bundled so that one call and one copy of the prompt's keys serve them."""
    run: list[Segment] = []
    for segment in segments:
        sibling = run and segment.parent is not None and segment.parent is run[0].parent
        if run and not (sibling and sum(map(len, run)) + len(segment) <= limit):
            yield run
            run = []
        run.append(segment)
    yield run


def _mask(pack: Pack, past: int, lengths: tuple[int, ...], window: int | None, like: Tensor) -> Tensor:
    """[sum(lengths), past + sum(lengths)]: each stretch of queries sees the past and itself, causally."""
    name = past, lengths, window
    if name not in pack.masks:
        owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        position = past + torch.cat([torch.arange(length) for length in lengths])
        distance = position[:, None] - torch.cat([torch.arange(past), position])
        visible = F.pad(owner[:, None] == owner, (past, 0), value=True) & (distance >= 0)
        if window is not None:
            visible &= distance < window
        # SDPA would turn a boolean mask into a new float one in every layer, and keep them all for backward.
        pack.masks[name] = torch.where(visible, 0.0, -torch.inf).to(like)
    return pack.masks[name]


def _cut(x: Tensor, first: int, end: int) -> Tensor:
    return x if end - first == x.shape[2] else x[:, :, first:end]


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped, **masking).transpose(1, 2)
