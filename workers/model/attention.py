"""Attention over a `Pack`, without a T x T mask.

`attention` is registered with transformers, which then builds no mask and leaves masking to us. Each segment attends
to the keys of its ancestors and, causally, to its own. A prompt with no parent is plain causal attention. Responses
are short and many, so they are bundled: one call, with one copy of the prompt's keys and a small mask, serves several.
For the tree in `packing`, the bundle of all responses has this mask:

           p0 p1 p2   a0 a1   x0   y0 y1   b0
      a0    x  x  x    x  .    .    .  .    .
      a1    x  x  x    x  x    .    .  .    .
      x0    x  x  x    x  x    x    .  .    .
      y0    x  x  x    x  x    .    x  .    .
      y1    x  x  x    x  x    .    x  x    .
      b0    x  x  x    .  .    .    .  .    x

We do not use transformers' KV cache for this, because it is silently wrong under gradient checkpointing.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from orarl.errors import InputError
from orarl.workers.model.packing import KeyValues, Pack, Segment, count_tokens, join_states
from orarl.workers.model.transfer import to_device

IMPLEMENTATION = "orarl"
MAX_MASK_ROWS = 256  # the most queries in one masked call
# The keywords with which a layer asks for chosen keys, capped scores or attention sinks.
UNSUPPORTED_OPTIONS = ("indices", "softcap", "s_aux")


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's index
def attention(
    module: Any,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, kv heads, T, D]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Any,  # a Pack or a DecodeBatch
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:  # [1, T, heads, D], and no attention weights
    """Compute one layer's attention. This has the signature of transformers' attention functions."""
    if attention_mask is not None or any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS):
        raise InputError(
            f"{type(module).__name__} is neither plain nor sliding-window attention, so rows cannot share a prompt. "
            "Set actor.share_prefix=false, or shares_prefix = False in your model.family."
        )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = _sliding_window(module)
    if isinstance(layout, Pack):
        return layout.backend.attend_pack(layout, module.layer_idx, query, key, value, scale, window), None
    return layout.attend(module.layer_idx, query, key, value, scale, window), None


AttentionInterface.register(IMPLEMENTATION, attention)


def _sliding_window(module: nn.Module) -> int | None:
    """Return how many tokens a query of this layer sees, itself included, or None if it sees all before it."""
    config: Any = module.config
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def attend_pack(
    pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
) -> Tensor:  # [1, T, heads, D]
    """Compute attention over a pack, one bundle of segments at a time. This is the default `Backend.attend_pack`."""
    states = pack.record_keys_and_values(layer, key, value)
    max_bundle_tokens = MAX_MASK_ROWS if pack.backend.bundles_responses else 0
    bundles = list(_bundle_segments(pack.segments, max_bundle_tokens))
    queries_by_bundle = query.split([count_tokens(bundle) for bundle in bundles], dim=2)

    outputs = []
    for bundle, queries in zip(bundles, queries_by_bundle, strict=True):
        visible_segments = [*bundle[0].ancestors, *bundle]
        context = join_states([states[segment] for segment in visible_segments])
        outputs += _attend_bundle(pack, bundle, queries, context, scale, window)
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def _bundle_segments(segments: Sequence[Segment], max_tokens: int) -> Iterator[list[Segment]]:
    """Yield bundles of consecutive segments that descend from one parent, as far as they fit `max_tokens`."""
    bundle = [segments[0]]
    for segment in segments[1:]:
        shared_parent = bundle[0].parent
        is_related = shared_parent is not None and (segment.parent is shared_parent or segment.parent in bundle)
        if is_related and count_tokens(bundle) + len(segment) <= max_tokens:
            bundle.append(segment)
        else:
            yield bundle
            bundle = [segment]
    yield bundle


class _Node(NamedTuple):
    """What a mask depends on, of one segment in a bundle. Bundles of the same shape share their mask."""

    length: int
    parent: int | None  # its parent's index in the bundle; None if that is the parent of the whole bundle


def _attend_bundle(
    pack: Pack, bundle: list[Segment], queries: Tensor, context: KeyValues, scale: float, window: int | None
) -> list[Tensor]:
    """Return a bundle's output, in consecutive pieces. `context` covers the bundle's ancestors, and then the bundle."""
    n_keys = context.keys.shape[2]
    if len(bundle) == 1 and (window is None or window >= n_keys):
        output = pack.backend.attend_causally(queries, context.keys, context.values, scale)
        if output is not None:
            return [output]

    # A bundle of several segments fits one chunk. Only a segment that is alone can be longer.
    outputs = []
    start = bundle[0].start  # of the chunk, among the keys
    for chunk in queries.split(MAX_MASK_ROWS, dim=2):
        end = start + chunk.shape[2]
        first_key = 0 if window is None else max(0, start + 1 - window)
        n_past = start - first_key
        nodes = _describe_bundle(bundle) if len(bundle) > 1 else (_Node(end - start, None),)
        mask = pack.cached((_tree_mask, nodes, n_past, window), partial(_tree_mask, nodes, n_past, window, queries))
        keys = _slice_tokens(context.keys, first_key, end)
        values = _slice_tokens(context.values, first_key, end)
        outputs.append(pack.backend.attend(chunk, keys, values, scale, attn_mask=mask))
        start = end
    return outputs


def _describe_bundle(bundle: list[Segment]) -> tuple[_Node, ...]:
    index_of: dict[Segment | None, int] = {segment: index for index, segment in enumerate(bundle)}
    return tuple(_Node(len(segment), index_of.get(segment.parent)) for segment in bundle)


def _tree_mask(nodes: Sequence[_Node], n_past: int, window: int | None, like: Tensor) -> Tensor:
    """Return the additive mask [queries, n_past + queries] of a bundle that follows `n_past` keys."""
    sees_node = torch.eye(len(nodes), dtype=torch.bool)  # [i, j] is whether node j is node i or an ancestor of it
    node_positions: list[Tensor] = []  # of each node's tokens within their row
    for index, node in enumerate(nodes):
        if node.parent is None:
            first_position = n_past
        else:
            sees_node[index] |= sees_node[node.parent]
            first_position = int(node_positions[node.parent][-1]) + 1
        node_positions.append(torch.arange(node.length) + first_position)

    lengths = torch.tensor([node.length for node in nodes])
    node_of_token = torch.arange(len(nodes)).repeat_interleave(lengths)  # [queries]
    in_same_row = sees_node[node_of_token][:, node_of_token]  # [queries, queries]
    in_same_row = F.pad(in_same_row, (n_past, 0), value=True)  # the past is part of every row

    query_positions = torch.cat(node_positions)
    key_positions = torch.cat([torch.arange(n_past), query_positions])
    distance = query_positions[:, None] - key_positions
    visible = in_same_row & (distance >= 0)
    if window is not None:
        visible &= distance < window
    return additive_mask(visible, like)


def additive_mask(visible: Tensor, like: Tensor) -> Tensor:
    """Turn a boolean mask into one of 0 and -inf, with the dtype and device of `like`.

    SDPA would otherwise make a new float mask in every layer, and keep them all for the backward pass.
    """
    return to_device(torch.where(visible, 0.0, -torch.inf).to(like.dtype), like.device)


def _slice_tokens(states: Tensor, start: int, end: int) -> Tensor:
    """Slice [1, heads, tokens, D] by token. A slice of everything is skipped, as its backward pass would copy."""
    return states if end - start == states.shape[2] else states[:, :, start:end]
