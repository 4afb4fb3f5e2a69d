"""The KV cache of generation, in which the rows of a prompt share one copy of that prompt.

The cache is a tensor [blocks, kv heads, slots, D] for each layer. Unlike vLLM's small pages, one cache block holds a
whole prompt, and then every token that has been fed to the rows that continue it. Each decode step appends one slot
per row. A mask says which slots a row sees. Here rows a and b have been fed two tokens each:

    slot      0  1  2   3  4   5  6
    holds    p0 p1 p2  a0 b0  a1 b1
    a sees    x  x  x   x  .   x  .
    b sees    x  x  x   .  x   .  x

The new tokens of a block's rows are the queries of one attention problem over its slots, so a layer makes one SDPA call
for the whole batch. A row that ends or forks only drops or copies its row of the mask, and moves no keys.

Every query is scored against all slots of its block, even those that it does not see. So the backend limits the rows
in a block, and a prompt with more rows than that is copied into several blocks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.attention import additive_mask
from orarl.workers.model.packing import (
    KeyValues,
    LayerState,
    RecurrentState,
    Segment,
    State,
    StateKey,
    make_root,
    map_state,
)

if TYPE_CHECKING:
    from orarl.workers.backends import Backend

GROWTH = 256  # the fewest slots by which the cache grows
COMPACT_AT = 0.75  # blocks without rows are freed once at most this share is in use, since that copies the others


class _AttentionIndices(NamedTuple):
    """What the attention layers of one decode step share. The indices are into tensors flattened to [vectors, D]."""

    to_blocks: Tensor  # gathers the queries, from the model's order into the blocks'
    to_rows: Tensor  # gathers the outputs back
    mask: Tensor  # [blocks, 1, queries, slots]


class DecodeBatch:
    """The layout of the decode steps of a batch of rows. Like a `Pack`, it reaches the layers as the keyword `layout`.

    The model sees a step as one sequence of B tokens, one for each row. Call `advance` before each step.
    """

    def __init__(
        self,
        starts: Sequence[Segment],
        device: torch.device,
        backend: Backend,
        max_new_tokens: int,
        consumed: Collection[Segment],
    ) -> None:
        """Start one row from each prefilled segment of `starts`, which is a prompt or descends from one.

        No row may be fed more than `max_new_tokens`. The segments in `consumed` are not needed again: each layer's
        state is deleted from them as soon as it has been copied, so that memory never holds it all twice.
        """
        self.starts = list(starts)
        self.device = device
        self.backend = backend
        self.consumed = consumed
        # A layer's entry is made from the prefilled segments when that layer first runs.
        self.caches: dict[StateKey, LayerState] = {}  # tensors of [blocks, kv heads, capacity, D]
        self.recurrent_states: dict[StateKey, RecurrentState] = {}  # tensors of [B, ...]

        self.row_blocks = _assign_blocks(starts, backend.lane_rows)  # the block of each row
        n_blocks = max(self.row_blocks) + 1
        self.first_slots: list[dict[Segment, int]] = [{} for _ in range(n_blocks)]  # of each block's prefilled segments
        self.used_slots = [0] * n_blocks
        for block, start in zip(self.row_blocks, starts, strict=True):
            for segment in start.path:
                if segment not in self.first_slots[block]:
                    self.first_slots[block][segment] = self.used_slots[block]
                    self.used_slots[block] += len(segment)

        block_sizes = Counter(self.row_blocks)
        self.max_capacity = max(self.used_slots[block] + size * max_new_tokens for block, size in block_sizes.items())
        self.visible = self._initial_visibility().to(device)  # [B, capacity]: the slots of its block that a row sees
        # The position id of each row's latest token.
        self.positions = torch.tensor([start.next_position - 1 for start in starts], device=device)
        self._index_rows()

    @property
    def capacity(self) -> int:
        """The number of slots that are allocated in each block."""
        return self.visible.shape[1]

    def _initial_visibility(self) -> Tensor:
        capacity = min(max(self.used_slots) + GROWTH, self.max_capacity)
        visible = torch.zeros(len(self.starts), capacity, dtype=torch.bool)
        for row, start in enumerate(self.starts):
            first_slots = self.first_slots[self.row_blocks[row]]
            for segment in start.path:
                visible[row, first_slots[segment] : first_slots[segment] + len(segment)] = True
        return visible

    def _index_rows(self) -> None:
        """Build the tensors that lead from rows to blocks and back. For `row_blocks = [0, 1, 0]` they are:

        block_of_row     [0, 1, 0]
        index_in_block   [0, 0, 1]
        slot_stride      [2, 1, 2]          a step adds a slot for each row of the block
        rows_of_block    [[0, 2], [1, 0]]   padded with row 0, whose output there is never read
        """
        rows_of_block: list[list[int]] = [[] for _ in self.used_slots]
        index_in_block = []
        for row, block in enumerate(self.row_blocks):
            index_in_block.append(len(rows_of_block[block]))
            rows_of_block[block].append(row)
        self.block_sizes = [len(rows) for rows in rows_of_block]

        strides = [self.block_sizes[block] for block in self.row_blocks]
        # `advance` adds the stride to this, which gives a block's rows its next free slots, in order.
        latest_slots = [
            self.used_slots[block] + index - stride
            for block, index, stride in zip(self.row_blocks, index_in_block, strides, strict=True)
        ]
        table = torch.tensor([self.row_blocks, index_in_block, strides, latest_slots], device=self.device)  # one copy
        self.block_of_row = table[0]
        self.index_in_block = table[1]
        self.slot_stride = table[2]
        self.latest_slot = table[3]

        width = max(self.block_sizes)
        padded_rows = [rows + [0] * (width - len(rows)) for rows in rows_of_block]
        self.rows_of_block = torch.tensor(padded_rows, device=self.device)

    # Between steps

    def select_rows(self, rows: list[int]) -> None:
        """Keep only `rows`, in this order. A row that is listed twice forks."""
        index = torch.tensor(rows, device=self.device)
        self.starts = [self.starts[row] for row in rows]
        self.row_blocks = [self.row_blocks[row] for row in rows]
        self.visible = self.visible[index]
        self.positions = self.positions[index]
        _replace_tensors(self.recurrent_states, lambda tensor: tensor.index_select(0, index))

        blocks_in_use = sorted(set(self.row_blocks))
        if len(blocks_in_use) <= COMPACT_AT * len(self.used_slots):
            self._select_blocks(blocks_in_use)
        self._index_rows()

    def _select_blocks(self, blocks: list[int]) -> None:
        index = torch.tensor(blocks, device=self.device)
        _replace_tensors(self.caches, lambda tensor: tensor.index_select(0, index))
        self.first_slots = [self.first_slots[block] for block in blocks]
        self.used_slots = [self.used_slots[block] for block in blocks]
        self.row_blocks = [blocks.index(block) for block in self.row_blocks]

    def advance(self) -> Tensor:  # [1, B]
        """Give each row a slot for the token that it is about to be fed, and return those tokens' position ids."""
        self.used_slots = [used + size for used, size in zip(self.used_slots, self.block_sizes, strict=True)]
        self.length = max(self.used_slots)  # attention reads this many slots of every block
        if self.length > self.capacity:
            self._grow()
        self.latest_slot = self.latest_slot + self.slot_stride
        self.positions = self.positions + 1
        self.visible = self.visible.scatter(1, self.latest_slot[:, None], True)
        self._attention_indices: dict[tuple[int, int | None], _AttentionIndices] = {}  # by kv heads and window
        self._write_indices: dict[int, Tensor] = {}  # by kv heads
        return self.positions[None]

    def _grow(self) -> None:
        headroom = max(GROWTH, self.capacity // 4)
        new_slots = min(self.length + headroom, self.max_capacity) - self.capacity
        self.visible = F.pad(self.visible, (0, new_slots))
        _replace_tensors(self.caches, lambda tensor: F.pad(tensor, (0, 0, 0, new_slots)))

    def extract_segment(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> Segment:
        """Copy a row's state out of the cache, as a prefilled segment from which a later batch can continue.

        `ids` are the first tokens that the row was fed. A recurrent state cannot be cut back, so with recurrent layers
        they must be all of them. The result is a child of the row's start or, `with_prompt`, has no parent.
        """
        start = self.starts[row]
        if not ids:
            return start
        row_slots = self.visible[row].nonzero()[:, 0]  # in the order of the row's tokens
        first_token = 0 if with_prompt else start.end
        slots = row_slots[first_token : start.end + len(ids)]
        block = self.row_blocks[row]

        state: dict[StateKey, LayerState] = {}
        for key, cache in self.caches.items():
            state[key] = map_state(lambda tensor: tensor[block, None].index_select(2, slots), cache)
        for key, recurrent_state in self.recurrent_states.items():
            state[key] = RecurrentState(recurrent_state.value[row, None].clone())
        segment = Segment(torch.tensor(ids), start, state=state)
        return make_root(segment.path, state) if with_prompt else segment

    # For the layers, during a step

    def get_recurrent_state(self, key: StateKey) -> Tensor:  # [B, ...]
        """Return a layer's recurrent state for each row."""
        if key not in self.recurrent_states:
            self.set_recurrent_state(key, torch.cat([start.state[key][0] for start in self.starts]))
            self._free_consumed_state(key)
        return self.recurrent_states[key].value

    def set_recurrent_state(self, key: StateKey, value: Tensor) -> None:
        """Replace a layer's recurrent state for each row."""
        self.recurrent_states[key] = RecurrentState(value)

    def append(self, key: StateKey, new: LayerState) -> list[Tensor]:  # each [blocks, kv heads, length, D]
        """Write this step's tensors, each [1, kv heads, B, D], into a layer's cache, and return all of that cache."""
        _, kv_heads, _, head_size = new[0].shape
        if key not in self.caches:
            self.caches[key] = self._make_cache(key, like=new)
            self._free_consumed_state(key)
        if kv_heads not in self._write_indices:
            # Where [block, kv head, slot] lies in the flattened cache, for each row and each kv head.
            block_heads = self.block_of_row[:, None] * kv_heads + torch.arange(kv_heads, device=self.device)
            self._write_indices[kv_heads] = (block_heads * self.capacity + self.latest_slot[:, None]).flatten()
        for cache, tensor in zip(self.caches[key], new, strict=True):
            cache.view(-1, head_size).index_copy_(0, self._write_indices[kv_heads], _flatten_vectors(tensor))
        return [cache.narrow(2, 0, self.length) for cache in self.caches[key]]

    def _make_cache(self, key: StateKey, like: LayerState) -> LayerState:
        """Allocate a layer's cache, and copy the state of the prefilled segments into it."""
        n_blocks = len(self.used_slots)
        cache = map_state(lambda new: new.new_zeros(n_blocks, new.shape[1], self.capacity, new.shape[3]), like)
        for block, first_slots in enumerate(self.first_slots):
            for segment, first_slot in first_slots.items():
                for tensor, prefilled in zip(cache, segment.state[key], strict=True):
                    tensor[block, :, first_slot : first_slot + len(segment)] = prefilled[0]
        return cache

    def _free_consumed_state(self, key: StateKey) -> None:
        for segment in self.consumed:
            del segment.state[key]

    def attend(
        self,
        layer: int,
        query: Tensor,  # [1, heads, B, D]
        key: Tensor,  # [1, kv heads, B, D]
        value: Tensor,
        scale: float,
        window: int | None,
        chosen_slots: Tensor | None = None,  # [B, length] bool, where a sparse layer picks what each row attends to
    ) -> Tensor:  # [1, B, heads, D]
        """Append this step's keys and values to a layer's cache, and compute that layer's attention."""
        _, heads, rows, head_size = query.shape
        kv_heads = key.shape[1]
        keys, values = self.append(layer, KeyValues(key, value))

        if (kv_heads, window) not in self._attention_indices:
            self._attention_indices[kv_heads, window] = self._make_attention_indices(heads, kv_heads, window, query)
        indices = self._attention_indices[kv_heads, window]
        mask = indices.mask if chosen_slots is None else self._block_mask(chosen_slots, heads // kv_heads, query)

        queries = _flatten_vectors(query).index_select(0, indices.to_blocks)
        queries = queries.view(len(self.used_slots), kv_heads, -1, head_size)
        output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return _flatten_vectors(output).index_select(0, indices.to_rows).view(1, rows, heads, head_size)

    def _make_attention_indices(self, heads: int, kv_heads: int, window: int | None, like: Tensor) -> _AttentionIndices:
        """Index the queries so that all which read one kv head of one block form one sequence, and no key is repeated.

        Query head h reads kv head `h // repeats`. With 4 heads, 2 kv heads and rows a and b in a block, SDPA is given:

            kv head 0:   a.h0  a.h1  b.h0  b.h1
            kv head 1:   a.h2  a.h3  b.h2  b.h3
        """
        repeats = heads // kv_heads
        # The model's queries are flattened as [row, head]. Gather them as [block, kv head, index in block, repeat].
        head = torch.arange(heads, device=self.device).view(kv_heads, 1, repeats)
        to_blocks = self.rows_of_block[:, None, :, None] * heads + head

        # The outputs are flattened as [block, index in block, repeat, kv head]. Gather them as [row, kv head, repeat].
        first_output = (self.block_of_row * self.rows_of_block.shape[1] + self.index_in_block) * heads  # [B]
        output_of_head = torch.arange(heads, device=self.device).view(repeats, kv_heads).T
        to_rows = first_output[:, None, None] + output_of_head

        visible = self.visible[:, : self.length]
        if window is not None:
            # A row's slots are in the order of its tokens, so counting those that it sees gives each one's age.
            count = visible.cumsum(dim=1)
            age = count[:, -1:] - count
            visible = visible & (age < window)
        return _AttentionIndices(to_blocks.flatten(), to_rows.flatten(), self._block_mask(visible, repeats, like))

    def _block_mask(self, visible: Tensor, repeats: int, like: Tensor) -> Tensor:
        """Turn the slots that each row sees, [B, length], into an additive mask [blocks, 1, queries, length]."""
        row_of_query = self.rows_of_block.repeat_interleave(repeats, dim=1)
        return additive_mask(visible, like)[row_of_query][:, None]


def _assign_blocks(starts: Sequence[Segment], max_rows: int) -> list[int]:
    """Return each row's block. The rows of one prompt fill a block up to `max_rows`, and then begin another."""
    rows_so_far = Counter[Segment]()
    block_indices: dict[tuple[Segment, int], int] = {}
    row_blocks = []
    for start in starts:
        prompt = start.path[0]
        copy = rows_so_far[prompt] // max_rows
        row_blocks.append(block_indices.setdefault((prompt, copy), len(block_indices)))
        rows_so_far[prompt] += 1
    return row_blocks


def _flatten_vectors(states: Tensor) -> Tensor:  # [batch, heads, tokens, D] -> [batch * tokens * heads, D]
    return states.transpose(1, 2).reshape(-1, states.shape[-1])


def _replace_tensors(states: dict[StateKey, State], function: Callable[[Tensor], Tensor]) -> None:
    """Apply `function` to every tensor, one layer at a time, so that memory never holds two copies of them all."""
    for key, state in states.items():
        states[key] = map_state(function, state)
