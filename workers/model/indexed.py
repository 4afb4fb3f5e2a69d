"""Qwen4's sparse attention on a `Pack` or a `DecodeBatch`.

An indexer cuts a sequence into blocks of a few tokens, and gives each block a key. A query attends to the blocks whose
keys score highest, up to a budget, and to the unfinished block at its end. The choice has no gradient.

A block may begin in a prompt and end in a response. So every token gets the key of the block that would end with it,
which depends only on the tokens before it, and is cached beside its key and value. Those at a block's end are read.
"""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orarl.workers.model.attention import MAX_MASK_ROWS
from orarl.workers.model.convolution import slide_window
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import IndexerKeys, KeyValues, Pack, join_states


class _IndexerOutput(NamedTuple):
    """The indexer's vectors for the tokens of a forward pass."""

    queries: Tensor  # [T, indexer heads, D]
    keys: Tensor  # [1, 1, T, D]: of the block that would end with each token


def indexed_attention_forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    layout: Pack | DecodeBatch,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute the attention layer, from [1, T, H] to [1, T, H]. This replaces the module's `forward`."""
    cos, sin = position_embeddings
    head_shape = (1, hidden_states.shape[1], -1, module.head_dim)
    query, gate = module.q_proj(hidden_states).unflatten(-1, (-1, 2 * module.head_dim)).chunk(2, dim=-1)
    query = _apply_rope(module, module.q_norm(query), cos, sin)
    key = module.k_norm(module.k_proj(hidden_states).view(head_shape))
    key = _apply_rope(module, key, cos, sin)
    value = module.v_proj(hidden_states).view(head_shape)

    query = query.transpose(1, 2)
    new = KeyValues(key.transpose(1, 2), value.transpose(1, 2))
    output = _attend(module, layout, hidden_states, position_embeddings, query, new)
    return module.o_proj((output * gate.sigmoid()).flatten(2)), None


def _apply_rope(module: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [B, T, heads, D]
    modeling: Any = inspect.getmodule(type(module))
    return modeling.apply_rotary_pos_emb(heads, cos=cos, sin=sin, unsqueeze_dim=2)


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's index
def _attend(
    module: Any,
    layout: Pack | DecodeBatch,
    hidden: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    query: Tensor,  # [1, heads, T, D]
    new: KeyValues,
) -> Tensor:  # [1, T, heads, D]
    index = _run_indexer(module.indexer, layout, hidden, position_embeddings)
    if isinstance(layout, Pack):
        return _attend_pack(module, layout, query, new, index)
    return _attend_decode_step(module, layout, query, new, index)


@torch.no_grad()
def _run_indexer(
    indexer: Any, layout: Pack | DecodeBatch, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor]
) -> _IndexerOutput:
    cos, sin = position_embeddings
    heads = indexer.index_qk_proj(hidden).unflatten(-1, (-1, indexer.index_head_dim))  # the last head is the key
    queries = _apply_rope(indexer, indexer.q_layernorm(heads[:, :, :-1]), cos, sin)
    # A block's key needs the rotation of its first token, so the angles slide through the window beside the keys.
    keys_and_angles = torch.cat([heads[0, :, -1], cos[0], sin[0]], dim=-1)
    history = indexer.compress_ratio - 1
    block_keys = slide_window(layout, indexer.layer_idx, keys_and_angles, history, partial(_pool_keys, indexer))
    return _IndexerOutput(queries[0], block_keys[None, None])


def _pool_keys(indexer: Any, keys_and_angles: Tensor) -> Tensor:
    """Give each window the mean of its tokens' keys, rotated by the position of its first token."""
    keys, angles = keys_and_angles.tensor_split([indexer.index_head_dim], dim=-1)
    windows = keys.float().unfold(1, indexer.compress_ratio, 1)
    means = windows.mean(dim=-1).to(keys.dtype)
    cos, sin = angles[:, : means.shape[1]].chunk(2, dim=-1)
    return _apply_rope(indexer, indexer.k_layernorm(means)[:, :, None], cos, sin)[:, :, 0]


def _is_dense(indexer: Any, length: int) -> bool:
    """Return whether all blocks of a sequence fit the budget, so that every query attends to all before it."""
    return length < indexer.token_budget + indexer.compress_ratio


def _score_blocks(queries: Tensor, block_keys: Tensor) -> Tensor:
    """Score queries [..., Q, heads, D] against keys [..., blocks, D]. The result is [..., Q, blocks]."""
    scores = queries.flatten(-3, -2).float() @ block_keys.float().mT
    return scores.relu_().unflatten(-2, queries.shape[-3:-1]).sum(dim=-2)


def _choose_blocks(indexer: Any, scores: Tensor, lengths: Tensor) -> Tensor:
    """Return which blocks each query sees, as [Q, blocks + 1]. `lengths` [Q] counts the tokens up to each query."""
    n_finished = (lengths // indexer.compress_ratio)[:, None]  # which is also the index of the unfinished block
    blocks = torch.arange(scores.shape[1] + 1, device=scores.device)
    scores = scores.masked_fill(blocks[:-1] >= n_finished, -torch.inf)
    budget = min(indexer.token_budget // indexer.compress_ratio, scores.shape[1])
    # Where fewer blocks are finished, this also picks later ones. Their tokens are hidden by the causal mask.
    best = scores.topk(budget, dim=1).indices
    return (blocks == n_finished).scatter(1, best, True)


def _attend_pack(module: Any, pack: Pack, query: Tensor, new: KeyValues, index: _IndexerOutput) -> Tensor:
    layer = module.layer_idx
    keys_by_segment = [IndexerKeys(keys) for keys in index.keys.split(pack.lengths, dim=2)]
    indexer_states = pack.record_states((layer, "index"), keys_by_segment)
    if _is_dense(module.indexer, max(segment.end for segment in pack.segments)):
        return pack.backend.attend_pack(pack, layer, query, new.keys, new.values, module.scaling, None)

    states = pack.record_keys_and_values(layer, new.keys, new.values)
    queries_by_segment = query.split(pack.lengths, dim=2)
    indexer_queries_by_segment = index.queries.split(pack.lengths)
    outputs = []
    for segment_index, segment in enumerate(pack.segments):
        outputs += _attend_segment(
            module,
            pack.backend,
            start=segment.start,
            queries=queries_by_segment[segment_index],
            context=join_states([states[part] for part in segment.path]),
            indexer_queries=indexer_queries_by_segment[segment_index],
            indexer_keys=join_states([indexer_states[part] for part in segment.path]).keys[0, 0],
        )
    return torch.cat(outputs, dim=1)


def _attend_segment(
    module: Any,
    backend: Any,
    *,
    start: int,  # the tokens before the segment
    queries: Tensor,  # [1, heads, segment's tokens, D]
    context: KeyValues,  # of its whole path
    indexer_queries: Tensor,  # [segment's tokens, indexer heads, D]
    indexer_keys: Tensor,  # [path's tokens, D]
) -> list[Tensor]:
    """Return one segment's output, in consecutive chunks."""
    block_size = module.indexer.compress_ratio
    outputs = []
    chunks = zip(queries.split(MAX_MASK_ROWS, dim=2), indexer_queries.split(MAX_MASK_ROWS), strict=True)
    for chunk, indexer_chunk in chunks:
        end = start + len(indexer_chunk)
        lengths = torch.arange(start + 1, end + 1, device=queries.device)
        block_keys = indexer_keys[block_size - 1 : end : block_size]
        chosen = _choose_blocks(module.indexer, _score_blocks(indexer_chunk, block_keys), lengths)
        # Each chunk has its own mask. The backward pass makes it again, or a layer would keep T x T values.
        attend = partial(_attend_chosen_blocks, backend=backend, block_size=block_size, scale=module.scaling, end=end)
        outputs.append(checkpoint(attend, chunk, context.keys, context.values, chosen, lengths, use_reentrant=False))
        start = end
    return outputs


def _attend_chosen_blocks(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lengths: Tensor,
    *,
    backend: Any,
    block_size: int,
    scale: float,
    end: int,
) -> Tensor:
    tokens = torch.arange(end, device=query.device)
    mask = chosen[:, tokens // block_size] & (tokens < lengths[:, None])
    return backend.attend(query, keys[:, :, :end], values[:, :, :end], scale, attn_mask=mask)


def _attend_decode_step(
    module: Any, batch: DecodeBatch, query: Tensor, new: KeyValues, index: _IndexerOutput
) -> Tensor:
    key = (module.layer_idx, "index")
    (suffix_keys,) = batch.append(key, IndexerKeys(index.keys))
    chosen_slots = None
    if not _is_dense(module.indexer, batch.prefix_width + batch.suffix_width):
        prefix_keys = batch.prefix_caches[key][0]
        prefix_scores = _score_blocks(index.queries[batch.rows_of_prefix], prefix_keys[:, 0])
        suffix_scores = _score_blocks(index.queries[:, None], suffix_keys[:, 0])
        slot_scores = torch.cat([prefix_scores[batch.prefix_of_row, batch.index_in_prefix], suffix_scores[:, 0]], dim=1)
        chosen_slots = _choose_slots(module.indexer, batch.visible_slots(), slot_scores)
    return batch.attend(
        module.layer_idx, query, new.keys, new.values, scale=module.scaling, window=None, chosen_slots=chosen_slots
    )


def _choose_slots(indexer: Any, visible: Tensor, slot_scores: Tensor) -> Tensor:  # all [B, slots]
    """Return the slots of the KV cache that each row attends to, given the score of each slot's indexer key.

    A row's slots are in the order of its tokens, with padding between its prefix and its suffix. So counting the slots
    that it sees tells which of its tokens each one holds. With blocks of 2 tokens:

        visible         1 1 1 0 1 1 0
        counts          1 2 3 3 4 5 5
        block_of_slot   0 0 1 1 1 2 2
        ends_block      0 1 0 0 1 0 0      the slots whose indexer key is a block's key
    """
    block_size = indexer.compress_ratio
    rows, slots = visible.shape
    counts = visible.cumsum(dim=1)
    block_of_slot = (counts - 1).clamp(min=0) // block_size
    ends_block = visible & (counts % block_size == 0)

    block_scores = slot_scores.new_zeros(rows, slots // block_size + 1)
    block_scores.scatter_add_(1, block_of_slot, slot_scores * ends_block)
    chosen = _choose_blocks(indexer, block_scores, lengths=counts[:, -1])
    return visible & chosen.gather(1, block_of_slot)
