"""Qwen4's sparse attention on a `Pack` or a `DecodeBatch`.

An indexer cuts a sequence into blocks of a few tokens, and gives each block a key. A query attends to the blocks whose
keys score highest, up to a budget, and to the unfinished block at its end. The choice has no gradient.

A block may begin in a prompt and end in a response. So every token gets the key of the block that would end with it,
which depends only on the tokens before it, and is kept beside its key and value. Only those at a block's end are read.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from orarl.workers.model.attention import QUERY_BLOCK
from orarl.workers.model.convolution import slide_window
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import BlockKeys, KeyValues, Pack, joined


def indexed_attention_forward(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    layout: Pack | DecodeBatch,
    **_: Any,
) -> tuple[Tensor, None]:
    """Compute the attention layer, from [1, T, H] to [1, T, H]."""
    cos, sin = position_embeddings
    by_head = (1, hidden_states.shape[1], -1, module.head_dim)
    query, gate = module.q_proj(hidden_states).unflatten(-1, (-1, 2 * module.head_dim)).chunk(2, dim=-1)
    query = _rotate(module, module.q_norm(query), cos, sin)
    key = _rotate(module, module.k_norm(module.k_proj(hidden_states).view(by_head)), cos, sin)
    value = module.v_proj(hidden_states).view(by_head)
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    output = _attend(module, layout, hidden_states, cos, sin, query, KeyValues(key, value))
    return module.o_proj((output * gate.sigmoid()).flatten(2)), None


def _rotate(module: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:  # [B, T, heads, D]
    modeling: Any = inspect.getmodule(type(module))
    return modeling.apply_rotary_pos_emb(heads, cos=cos, sin=sin, unsqueeze_dim=2)


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's number
def _attend(
    module: Any, layout: Pack | DecodeBatch, hidden: Tensor, cos: Tensor, sin: Tensor, query: Tensor, new: KeyValues
) -> Tensor:  # [1, T, heads, D]
    index_queries, block_keys = _index(module.indexer, layout, hidden, cos, sin)
    if isinstance(layout, Pack):
        return _attend_pack(module, layout, query, new, index_queries, block_keys)
    return _attend_step(module, layout, query, new, index_queries, block_keys)


@torch.no_grad()
def _index(indexer: Any, layout: Pack | DecodeBatch, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indexer's queries [T, heads, D], and the key [1, 1, T, D] of the block that ends with each token."""
    heads = indexer.index_qk_proj(hidden).unflatten(-1, (-1, indexer.index_head_dim))  # the last one is the key's
    queries = _rotate(indexer, indexer.q_layernorm(heads[:, :, :-1]), cos, sin)
    inputs = torch.cat([heads[0, :, -1], cos[0], sin[0]], dim=-1)
    history = indexer.compress_ratio - 1
    block_keys = slide_window(layout, indexer.layer_idx, inputs, history, partial(_block_keys, indexer))
    return queries[0], block_keys[None, None]


def _block_keys(indexer: Any, inputs: Tensor) -> Tensor:
    """Give each window the mean of its tokens' keys, rotated by the position of its first token."""
    keys, angles = inputs.tensor_split([indexer.index_head_dim], dim=-1)
    means = keys.float().unfold(1, indexer.compress_ratio, 1).mean(dim=-1).to(keys.dtype)
    cos, sin = angles[:, : means.shape[1]].chunk(2, dim=-1)
    return _rotate(indexer, indexer.k_layernorm(means)[:, :, None], cos, sin)[:, :, 0]


def _sees_everything(indexer: Any, length: int) -> bool:
    """Say whether all blocks of a sequence fit the budget, so that its attention is dense."""
    return length < indexer.token_budget + indexer.compress_ratio


def _score_blocks(queries: Tensor, block_keys: Tensor) -> Tensor:
    """Score queries [..., Q, heads, D] against keys [..., blocks, D]. The result is [..., Q, blocks]."""
    scores = queries.flatten(-3, -2).float() @ block_keys.float().mT
    return scores.relu_().unflatten(-2, queries.shape[-3:-1]).sum(dim=-2)


def _choose_blocks(indexer: Any, scores: Tensor, lengths: Tensor) -> Tensor:
    """Return which blocks each query sees, as [Q, blocks + 1]. `lengths` [Q] counts the tokens up to each query."""
    finished = (lengths // indexer.compress_ratio)[:, None]
    blocks = torch.arange(scores.shape[1] + 1, device=scores.device)
    scores = scores.masked_fill(blocks[:-1] >= finished, -torch.inf)
    budget = min(indexer.token_budget // indexer.compress_ratio, scores.shape[1])
    # Where fewer blocks are finished, this also picks later ones. Their tokens are hidden by the causal mask.
    best = scores.topk(budget, dim=1).indices
    return (blocks == finished).scatter(1, best, True)


def _attend_pack(
    module: Any, pack: Pack, query: Tensor, new: KeyValues, index_queries: Tensor, block_keys: Tensor
) -> Tensor:
    indexer, layer = module.indexer, module.layer_idx
    index_states = pack.share((layer, "index"), [BlockKeys(keys) for keys in block_keys.split(pack.lengths, 2)])
    if _sees_everything(indexer, max(segment.start + len(segment) for segment in pack.segments)):
        return pack.backend.attend_pack(pack, layer, query, new.keys, new.values, module.scaling, None)

    states = pack.share_keys_and_values(layer, new.keys, new.values)
    ratio = indexer.compress_ratio
    outputs = []
    segment_queries = zip(query.split(pack.lengths, 2), index_queries.split(pack.lengths), strict=True)
    for segment, (queries, selectors) in zip(pack.segments, segment_queries, strict=True):
        path = [*segment.ancestors, segment]
        keys, values = joined([states[part] for part in path])
        path_keys = joined([index_states[part] for part in path]).keys[0, 0]
        end = segment.start
        for chunk, chunk_selectors in zip(queries.split(QUERY_BLOCK, 2), selectors.split(QUERY_BLOCK), strict=True):
            lengths = torch.arange(len(chunk_selectors), device=query.device) + end + 1
            end += len(chunk_selectors)
            scores = _score_blocks(chunk_selectors, path_keys[ratio - 1 : end : ratio])
            chosen = _choose_blocks(indexer, scores, lengths)
            # Each chunk has a mask of its own. The backward pass makes it again, or a layer would keep T x T values.
            attend = partial(_attend_chosen, pack.backend, ratio, module.scaling, end)
            outputs.append(checkpoint(attend, chunk, keys, values, chosen, lengths, use_reentrant=False))
    return torch.cat(outputs, dim=1)


def _attend_chosen(
    backend: Any,
    ratio: int,
    scale: float,
    end: int,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Tensor,
    lengths: Tensor,
) -> Tensor:
    tokens = torch.arange(end, device=query.device)
    mask = chosen[:, tokens // ratio] & (tokens < lengths[:, None])
    return backend.attend(query, keys[:, :, :end], values[:, :, :end], scale, attn_mask=mask)


def _attend_step(
    module: Any, batch: DecodeBatch, query: Tensor, new: KeyValues, index_queries: Tensor, block_keys: Tensor
) -> Tensor:
    indexer, layer = module.indexer, module.layer_idx
    (block_keys,) = batch.append((layer, "index"), BlockKeys(block_keys))  # [lanes, 1, slots, D]
    if _sees_everything(indexer, batch.length):
        return batch.attend(layer, query, new.keys, new.values, module.scaling, None)

    slot_scores = _score_blocks(index_queries[batch.grid], block_keys[:, 0])[batch.lane, batch.seat]  # [B, slots]
    # A row's slots are in the order of its tokens, with those of its lane's other rows between them.
    visible = batch.visible[:, : batch.length]
    counts = visible.cumsum(dim=1)
    ratio = indexer.compress_ratio
    slot_blocks = (counts - 1).clamp(min=0) // ratio
    ends_block = visible & (counts % ratio == 0)
    scores = slot_scores.new_zeros(len(visible), batch.length // ratio + 1)
    scores.scatter_add_(1, slot_blocks, slot_scores * ends_block)
    chosen = _choose_blocks(indexer, scores, counts[:, -1])
    allowed = visible & chosen.gather(1, slot_blocks)
    return batch.attend(layer, query, new.keys, new.values, module.scaling, None, allowed)
