"""The KV cache of generation, in which a decode step costs only as much as the rows that are still running.

Each layer has two caches. The *prefix* cache holds each prompt once, for all the rows that continue it. The *suffix*
cache holds what belongs to one row alone. Here rows a and b continue prompt p, and row c continues prompt q:

    prefixes   p0 p1 p2        suffixes   a0 a1
               q0 q1 --                   b0 b1
                                          c0 c1

A layer makes two attention calls. In the first, all rows of a prompt are the queries of one problem, so its keys are
read once. In the second, each row attends to its suffix. Both calls return the log-sum-exp of their scores, which says
how much of the softmax's mass each part has, and so how to mix the two outputs. This is known as cascade attention.

Where no prompt has two rows, as in greedy decoding, there are no prefixes, and a suffix is the whole row.

The running rows are the first rows of the suffix cache. When one ends, another is moved into its place.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.packing import (
    KeyValues,
    LayerState,
    RecurrentState,
    Segment,
    State,
    StateKey,
    count_tokens,
    make_root,
    map_state,
)
from orarl.workers.model.transfer import indices_on

if TYPE_CHECKING:
    from orarl.workers.backends import Backend

GROWTH = 64  # the fewest tokens by which the suffix cache grows
COMPACT_AT = 0.75  # prefixes without rows are freed once at most this share is in use, since that copies the others
MASKED_SCORE = -3e4  # finite, so that a part which a sliding window hides altogether gets a weight of 0, and not NaN


class _PrefixIndices(NamedTuple):
    """The gathers around the call on the prefixes. They index tensors that are flattened to [vectors, D]."""

    to_prefixes: Tensor  # from the rows' order of the queries into the prefixes' order
    to_rows: Tensor  # and the outputs back


class _Masks(NamedTuple):
    """The additive masks of the two attention calls. None hides nothing."""

    prefix: Tensor | None  # [prefixes, 1, 1 or queries, prefix width]
    suffix: Tensor | None  # [B, 1, 1, suffix width]


class DecodeBatch:
    """The layout of the decode steps of a batch of rows. Like a `Pack`, it reaches the layers as the keyword `layout`.

    The model sees a step as one sequence of B tokens, one for each row. Before each step, call `reserve_slots` and
    then `advance`. The second and the step change tensors only in place, and depend on the host only through `shape`.
    So a CUDA graph of them can be replayed for as long as that stays the same.
    """

    def __init__(
        self,
        starts: Sequence[Segment],
        device: torch.device,
        backend: Backend,
        max_new_tokens: int,
        consumed: Collection[Segment],
        width_step: int = 1,
    ) -> None:
        """Start one row from each prefilled segment of `starts`, which is a prompt or descends from one.

        There may never be more rows than that, and no row may be fed more than `max_new_tokens`. The segments in
        `consumed` are not needed again: each layer's state is deleted from them as soon as it has been copied, so that
        memory never holds it all twice. The part of a suffix that attention reads grows by `width_step` at a time.
        """
        self.starts = list(starts)
        self.device = device
        self.backend = backend
        self.consumed = consumed
        self.row_version = 0  # grows whenever the rows change
        self.width_step = width_step
        self.max_rows = len(starts)
        # A layer's entries are made from the prefilled segments when that layer first runs.
        self.prefix_caches: dict[StateKey, LayerState] = {}  # tensors of [prefixes, kv heads, prefix width, D]
        self.suffix_caches: dict[StateKey, LayerState] = {}  # tensors of [max rows, kv heads, capacity, D]
        self.recurrent_states: dict[StateKey, RecurrentState] = {}  # tensors of [B, ...]

        self.prefixes, self.row_prefixes = _find_prefixes(starts)
        self.prefix_width = self._round_up(max(map(count_tokens, self.prefixes)))
        self.suffix_lengths = [start.end - self._prefix_length(row) for row, start in enumerate(starts)]
        self.max_capacity = self._round_up(max(self.suffix_lengths) + max_new_tokens)
        self.capacity = min(self._round_up(max(self.suffix_lengths) + GROWTH), self.max_capacity)
        # The position id of each row's latest token.
        self.positions = indices_on([start.next_position - 1 for start in starts], device)
        self._index_rows()

    def _round_up(self, tokens: int) -> int:
        return tokens + -tokens % self.backend.decode_width_multiple

    def _prefix_length(self, row: int) -> int:
        return count_tokens(self.prefixes[self.row_prefixes[row]])

    def _index_rows(self) -> None:
        """Build the tensors that lead from rows to prefixes and back. For `row_prefixes = [0, 1, 0]` they are:

        prefix_of_row     [0, 1, 0]
        index_in_prefix   [0, 0, 1]
        rows_of_prefix    [[0, 2], [1, 0]]   padded with row 0, whose output there is never read
        """
        rows_of_prefix: list[list[int]] = [[] for _ in self.prefixes]
        index_in_prefix = []
        for row, prefix in enumerate(self.row_prefixes):
            index_in_prefix.append(len(rows_of_prefix[prefix]))
            rows_of_prefix[prefix].append(row)
        most_rows = max(map(len, rows_of_prefix))
        padded_rows = [rows + [0] * (most_rows - len(rows)) for rows in rows_of_prefix]
        self.rows_of_prefix = indices_on(padded_rows, self.device)

        latest_slots = [length - 1 for length in self.suffix_lengths]
        table = indices_on([self.row_prefixes, index_in_prefix, latest_slots], self.device)  # one copy
        self.prefix_of_row = table[0]
        self.index_in_prefix = table[1]
        self.latest_slot = table[2]  # where each row's latest token is in its suffix

        prefix_lengths = [count_tokens(prefix) for prefix in self.prefixes]
        self.pads_prefixes = min(prefix_lengths) < self.prefix_width
        slots = torch.arange(self.prefix_width, device=self.device)
        self.prefix_is_filled = slots < indices_on(prefix_lengths, self.device)[:, None]
        self.row_version += 1
        self._prefix_indices: dict[tuple[int, int], _PrefixIndices] = {}  # by heads and kv heads

    # Between steps

    @torch.inference_mode()  # the caches are made in that mode, and can be written only in it
    def select_rows(self, rows: list[int]) -> None:
        """Keep only `rows`, in this order. A row that is listed twice forks. One that keeps its index is not copied."""
        index = indices_on(rows, self.device)
        self.starts = [self.starts[row] for row in rows]
        self.row_prefixes = [self.row_prefixes[row] for row in rows]
        self.suffix_lengths = [self.suffix_lengths[row] for row in rows]
        self.positions = self.positions[index]
        _replace_tensors(self.recurrent_states, lambda tensor: tensor.index_select(0, index))
        self._move_suffixes({target: source for target, source in enumerate(rows) if target != source})

        prefixes_in_use = sorted(set(self.row_prefixes))
        if len(prefixes_in_use) <= COMPACT_AT * len(self.prefixes):
            self._select_prefixes(prefixes_in_use)
        self._index_rows()

    def _move_suffixes(self, source_of_target: dict[int, int]) -> None:
        if not source_of_target:
            return
        length = max(self.suffix_lengths[target] for target in source_of_target)
        targets, sources = indices_on([list(source_of_target), list(source_of_target.values())], self.device)
        for cache in self.suffix_caches.values():
            for tensor in cache:
                filled = tensor.narrow(2, 0, length)
                filled.index_copy_(0, targets, filled.index_select(0, sources))

    def _select_prefixes(self, prefixes: list[int]) -> None:
        index = indices_on(prefixes, self.device)
        _replace_tensors(self.prefix_caches, lambda tensor: tensor.index_select(0, index))
        self.prefixes = [self.prefixes[prefix] for prefix in prefixes]
        self.row_prefixes = [prefixes.index(prefix) for prefix in self.row_prefixes]

    @property
    def shape(self) -> tuple[int, int]:
        """A value that changes whenever a step would use other tensors, or other parts of them."""
        return self.row_version, self.suffix_width

    @torch.inference_mode()
    def reserve_slots(self) -> None:
        """Make room in each row's suffix for the token that it is about to be fed."""
        self.suffix_lengths = [length + 1 for length in self.suffix_lengths]
        longest = max(self.suffix_lengths)
        width = self._round_up(longest + -longest % self.width_step)
        self.suffix_width = min(width, self.max_capacity)  # attention reads this many slots of every suffix
        if self.suffix_width > self.capacity:
            self._grow()

    def advance(self) -> Tensor:  # [1, B]
        """Move each row on to that slot, and return the new tokens' position ids."""
        self.latest_slot += 1
        self.positions += 1
        self._masks: dict[tuple[int, int | None], _Masks] = {}  # by query heads per kv head, and window
        self._write_indices: dict[int, Tensor] = {}  # by kv heads
        return self.positions[None]

    def _grow(self) -> None:
        headroom = max(GROWTH, self.capacity // 4)
        new_slots = min(self._round_up(self.suffix_width + headroom), self.max_capacity) - self.capacity
        _replace_tensors(self.suffix_caches, lambda tensor: F.pad(tensor, (0, 0, 0, new_slots)))
        self.capacity += new_slots

    def extract_segment(self, row: int, ids: Sequence[int], with_prompt: bool = False) -> Segment:
        """Copy a row's state out of the cache, as a prefilled segment from which a later batch can continue.

        `ids` are the first tokens that the row was fed. A recurrent state cannot be cut back, so with recurrent layers
        they must be all of them. The result is a child of the row's start or, `with_prompt`, has no parent.
        """
        start = self.starts[row]
        if not ids:
            return start
        prefix = self.row_prefixes[row]
        prefix_length = self._prefix_length(row)
        first_fed = start.end - prefix_length
        slots = slice(0 if with_prompt else first_fed, first_fed + len(ids))

        state: dict[StateKey, LayerState] = {}
        for key, suffix_cache in self.suffix_caches.items():
            tensors = []
            for prefixes, suffixes in zip(self.prefix_caches[key], suffix_cache, strict=True):
                kept_prefix = prefixes[prefix, None, :, : prefix_length if with_prompt else 0]
                tensors.append(torch.cat([kept_prefix, suffixes[row, None, :, slots]], dim=2))
            state[key] = type(suffix_cache)._make(tensors)
        for key, recurrent_state in self.recurrent_states.items():
            state[key] = RecurrentState(recurrent_state.value[row, None].clone())
        segment = Segment(torch.tensor(ids), start, state=state)
        return make_root(segment.path, state) if with_prompt else segment

    # For the layers, during a step

    def get_recurrent_state(self, key: StateKey) -> Tensor:  # [B, ...]
        """Return a layer's recurrent state for each row."""
        if key not in self.recurrent_states:
            self.recurrent_states[key] = RecurrentState(torch.cat([start.state[key][0] for start in self.starts]))
            self._free_consumed_state(key)
        return self.recurrent_states[key].value

    def set_recurrent_state(self, key: StateKey, value: Tensor) -> None:
        """Replace a layer's recurrent state for each row."""
        self.recurrent_states[key].value.copy_(value)

    def append(self, key: StateKey, new: LayerState) -> list[Tensor]:  # each [B, kv heads, suffix width, D]
        """Write this step's tensors, each [1, kv heads, B, D], into a layer's suffix cache, and return the suffixes."""
        _, kv_heads, rows, head_size = new[0].shape
        if key not in self.suffix_caches:
            self._make_caches(key, like=new)
        if kv_heads not in self._write_indices:
            # Where [row, kv head, latest slot] lies in the flattened cache.
            row_heads = torch.arange(rows * kv_heads, device=self.device).view(rows, kv_heads)
            self._write_indices[kv_heads] = (row_heads * self.capacity + self.latest_slot[:, None]).flatten()
        suffixes = []
        for cache, tensor in zip(self.suffix_caches[key], new, strict=True):
            cache.view(-1, head_size).index_copy_(0, self._write_indices[kv_heads], _flatten_vectors(tensor))
            suffixes.append(cache[:rows, :, : self.suffix_width])
        return suffixes

    def _make_caches(self, key: StateKey, like: LayerState) -> None:
        """Allocate a layer's two caches, and copy the state of the prefilled segments into them."""
        suffixes = [
            start.path[len(self.prefixes[prefix]) :]
            for start, prefix in zip(self.starts, self.row_prefixes, strict=True)
        ]
        self.prefix_caches[key] = _stack_paths(self.prefixes, key, like, len(self.prefixes), self.prefix_width)
        self.suffix_caches[key] = _stack_paths(suffixes, key, like, self.max_rows, self.capacity)
        self._free_consumed_state(key)

    def _free_consumed_state(self, key: StateKey) -> None:
        for segment in self.consumed:
            del segment.state[key]

    def visible_slots(self) -> Tensor:  # [B, prefix width + suffix width]
        """Return which slots of its prefix, and then of its suffix, hold each row's tokens. They are in order."""
        return torch.cat([self.prefix_is_filled[self.prefix_of_row], self._suffix_is_filled()], dim=1)

    def _suffix_is_filled(self) -> Tensor:  # [B, suffix width]
        return torch.arange(self.suffix_width, device=self.device) <= self.latest_slot[:, None]

    def attend(
        self,
        layer: int,
        query: Tensor,  # [1, heads, B, D]
        key: Tensor,  # [1, kv heads, B, D]
        value: Tensor,
        scale: float,
        window: int | None,
        chosen_slots: Tensor | None = None,  # some of `visible_slots`, where a sparse layer picks what a row attends to
    ) -> Tensor:  # [1, B, heads, D]
        """Append this step's keys and values to a layer's cache, and compute that layer's attention."""
        _, heads, rows, head_size = query.shape
        kv_heads = key.shape[1]
        repeats = heads // kv_heads
        keys, values = self.append(layer, KeyValues(key, value))
        if chosen_slots is None:
            masks = self._shared_masks(repeats, window, query)
        else:
            masks = self._split_into_masks(chosen_slots, repeats, query)

        # The query heads that read one kv head are the queries of one problem, so that no key is repeated.
        vectors = _flatten_vectors(query)
        queries = vectors.view(rows, kv_heads, repeats, head_size)
        output, log_sum_exp = self.backend.attend_with_lse(queries, keys, values, masks.suffix, scale)
        if self.prefix_width:
            prefix_output, prefix_log_sum_exp = self._attend_to_prefixes(layer, queries, masks.prefix, scale)
            suffix_mass = (log_sum_exp - prefix_log_sum_exp).sigmoid_()
            output = prefix_output.lerp_(output, suffix_mass[..., None].to(output.dtype))
        return output.reshape(1, rows, heads, head_size)

    def _attend_to_prefixes(
        self, layer: int, queries: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:  # like `queries`, [B, kv heads, repeats, D], and [B, kv heads, repeats]
        _, kv_heads, repeats, head_size = queries.shape
        if (kv_heads, repeats) not in self._prefix_indices:
            self._prefix_indices[kv_heads, repeats] = self._make_prefix_indices(kv_heads, repeats)
        indices = self._prefix_indices[kv_heads, repeats]

        keys, values = self.prefix_caches[layer]  # type: ignore[misc]
        by_prefix = queries.view(-1, head_size).index_select(0, indices.to_prefixes)
        by_prefix = by_prefix.view(len(keys), kv_heads, -1, head_size)
        output, log_sum_exp = self.backend.attend_with_lse(by_prefix, keys, values, mask, scale)
        output = _flatten_vectors(output).index_select(0, indices.to_rows)
        log_sum_exp = log_sum_exp.mT.reshape(-1).index_select(0, indices.to_rows)
        return output.view(queries.shape), log_sum_exp.view(queries.shape[:-1])

    def _make_prefix_indices(self, kv_heads: int, repeats: int) -> _PrefixIndices:
        """Index the queries so that all which read one kv head of one prefix form one sequence.

        Query head h reads kv head `h // repeats`. With 4 heads, 2 kv heads and rows a and b, the kernel is given:

            kv head 0:   a.h0  a.h1  b.h0  b.h1
            kv head 1:   a.h2  a.h3  b.h2  b.h3
        """
        heads = kv_heads * repeats
        # The queries are flattened as [row, head]. Gather them as [prefix, kv head, index in prefix, repeat].
        head = torch.arange(heads, device=self.device).view(kv_heads, 1, repeats)
        to_prefixes = self.rows_of_prefix[:, None, :, None] * heads + head

        # The outputs are flattened as [prefix, index in prefix, repeat, kv head]. Gather them as [row, head].
        first_output = (self.prefix_of_row * self.rows_of_prefix.shape[1] + self.index_in_prefix) * heads  # [B]
        output_of_head = torch.arange(heads, device=self.device).view(repeats, kv_heads).T
        to_rows = first_output[:, None, None] + output_of_head
        return _PrefixIndices(to_prefixes.flatten(), to_rows.flatten())

    def _shared_masks(self, repeats: int, window: int | None, like: Tensor) -> _Masks:
        """Return the masks of a dense or sliding-window layer. They are made once in a step, for all such layers."""
        if (repeats, window) in self._masks:
            return self._masks[repeats, window]
        if window is None or window >= self.prefix_width + self.suffix_width:
            pads_suffixes = min(self.suffix_lengths) < self.suffix_width
            masks = _Masks(
                prefix=_additive(self.prefix_is_filled, like)[:, None, None] if self.pads_prefixes else None,
                suffix=_additive(self._suffix_is_filled(), like)[:, None, None] if pads_suffixes else None,
            )
        else:
            visible = self.visible_slots()
            count = visible.cumsum(dim=1)
            age = count[:, -1:] - count
            masks = self._split_into_masks(visible & (age < window), repeats, like)
        self._masks[repeats, window] = masks
        return masks

    def _split_into_masks(self, visible: Tensor, repeats: int, like: Tensor) -> _Masks:
        """Turn the slots that each row sees, laid out as `visible_slots`, into the masks of the two calls."""
        in_prefix, in_suffix = visible.split([self.prefix_width, self.suffix_width], dim=1)
        row_of_query = self.rows_of_prefix.repeat_interleave(repeats, dim=1)
        return _Masks(_additive(in_prefix, like)[row_of_query][:, None], _additive(in_suffix, like)[:, None, None])


def _find_prefixes(starts: Sequence[Segment]) -> tuple[list[list[Segment]], list[int]]:
    """Return the path that the rows of each prompt have in common, and each row's index among those paths.

    If no prompt has two rows, all rows get one empty prefix.
    """
    common_paths: dict[Segment, list[Segment]] = {}
    for start in starts:
        path = start.path
        common = common_paths.get(path[0], path)
        common_paths[path[0]] = [segment for segment in common if segment in path]
    if len(common_paths) == len(starts):
        return [[]], [0] * len(starts)
    index_of_prompt = {prompt: index for index, prompt in enumerate(common_paths)}
    return list(common_paths.values()), [index_of_prompt[start.path[0]] for start in starts]


def _stack_paths(paths: Sequence[Sequence[Segment]], key: StateKey, like: State, rows: int, width: int) -> State:
    """Return a cache of [rows, kv heads, width, D] whose first rows begin with one layer's state of these paths."""
    cache = map_state(lambda new: new.new_zeros(rows, new.shape[1], width, new.shape[3]), like)
    for row, path in enumerate(paths):
        slot = 0
        for segment in path:
            for tensor, prefilled in zip(cache, segment.state[key], strict=True):
                tensor[row, :, slot : slot + len(segment)] = prefilled[0]
            slot += len(segment)
    return cache


def _additive(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, MASKED_SCORE).to(like)


def _flatten_vectors(states: Tensor) -> Tensor:  # [batch, heads, tokens, D] -> [batch * tokens * heads, D]
    return states.transpose(1, 2).reshape(-1, states.shape[-1]).contiguous()


def _replace_tensors(states: dict[StateKey, State], function: Callable[[Tensor], Tensor]) -> None:
    """Apply `function` to every tensor, one layer at a time, so that memory never holds two copies of them all."""
    for key, state in states.items():
        states[key] = map_state(function, state)
