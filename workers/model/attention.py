"""Attention over a `Pack`, with no T x T mask. Registered with transformers, which then leaves masking to us."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from orarl.errors import InputError
from orarl.workers.model.packing import Pack, Segment, joined

IMPLEMENTATION = "orarl"
QUERY_BLOCK = 256  # a mask never has more rows than this
UNSUPPORTED = "indices", "softcap", "s_aux"  # with which a layer asks for chosen keys, capped scores or attention sinks


def window_of(module: nn.Module) -> int | None:
    """How many tokens, its own included, a query of this layer sees; None is all."""
    config: Any = module.config
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's number
def attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, kv heads, T, D]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:  # [1, T, heads, D]
    if attention_mask is not None or any(options.get(name) is not None for name in UNSUPPORTED):
        raise InputError(
            f"{type(module).__name__} is neither plain nor sliding-window attention, so rows cannot share a prompt. "
            "Set actor.share_prefix=false, or shares_prefix = False in your model.family."
        )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = layout.backend.attend_pack if isinstance(layout, Pack) else type(layout).attend
    layer: Any = module.layer_idx
    return attend(layout, layer, query, key, value, scale, window_of(module)), None


AttentionInterface.register(IMPLEMENTATION, attention)


def attend_pack(
    pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:
    states = pack.share_keys_and_values(layer, key, value)
    runs = list(_runs(pack.segments, QUERY_BLOCK if pack.backend.bundles_responses else 0))
    outputs = []
    for run, queries in zip(runs, query.split([sum(map(len, run)) for run in runs], 2), strict=True):
        keys, values = joined([states[segment] for segment in (*run[0].ancestors, *run)])
        past, total = run[0].start, keys.shape[2]
        plain = len(run) == 1 and (window is None or window >= total)
        if plain and (output := pack.backend.attend_causally(queries, keys, values, scale)) is not None:
            outputs.append(output)
            continue
        shape = tuple((len(s), run.index(s.parent) if s.parent in run else -1) for s in run)
        for index, block in enumerate(queries.split(QUERY_BLOCK, 2)):
            begin = past + index * QUERY_BLOCK
            first, end = max(0, begin + 1 - (window or total)), begin + block.shape[2]
            mask = _mask(pack, begin - first, shape if len(run) > 1 else ((block.shape[2], -1),), window, query)
            visible = _cut(keys, first, end), _cut(values, first, end)
            outputs.append(pack.backend.attend(block, *visible, scale, attn_mask=mask))
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _runs(segments: Sequence[Segment], limit: int) -> Iterator[list[Segment]]:
    """Short responses to one prompt, bundled so that one call and one copy of the prompt's keys serve them."""
    run: list[Segment] = []
    for segment in segments:
        kin = run and run[0].parent is not None and segment.parent in (run[0].parent, *run)
        if run and not (kin and sum(map(len, run)) + len(segment) <= limit):
            yield run
            run = []
        run.append(segment)
    yield run


def _mask(pack: Pack, past: int, shape: tuple[tuple[int, int], ...], window: int | None, like: Tensor) -> Tensor:
    """[queries, past + queries]. `shape` has each stretch's length and parent among them, or -1 for none.

    A stretch sees the past, its ancestors and itself, causally.
    """
    name = past, shape, window
    if name not in pack.plans:
        sees = torch.eye(len(shape), dtype=torch.bool)
        spans: list[Tensor] = []
        for number, (length, parent) in enumerate(shape):
            sees[number] |= sees[number if parent < 0 else parent].clone()
            spans.append(torch.arange(length) + (past if parent < 0 else spans[parent][-1] + 1))
        owner = torch.arange(len(shape)).repeat_interleave(torch.tensor([length for length, _ in shape]))
        position = torch.cat(spans)
        distance = position[:, None] - torch.cat([torch.arange(past), position])
        visible = F.pad(sees[owner][:, owner], (past, 0), value=True) & (distance >= 0)
        if window is not None:
            visible &= distance < window
        # SDPA would turn a boolean mask into a new float one in every layer, and keep them all for backward.
        pack.plans[name] = torch.where(visible, 0.0, -torch.inf).to(like)
    return pack.plans[name]


def _cut(x: Tensor, first: int, end: int) -> Tensor:
    return x if end - first == x.shape[2] else x[:, :, first:end]
