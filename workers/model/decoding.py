"""The layout of a decode batch: one new token per row, against keys and values that a prompt's rows hold once.

Up to `Backend.lane_rows` rows of one prompt share a lane: one sequence of slots with the prompt and every token that
they have been fed. A mask says which slots a row sees. So a layer makes one attention call, and a row that forks or
ends moves no keys.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.packing import KeyValues, LayerState, Recurrent, Segment, StateKey, as_root

if TYPE_CHECKING:
    from orarl.workers.backends import Backend

GROWTH = 256  # the fewest slots by which the lanes grow


class _Plan(NamedTuple):
    """What the layers of one pass share. Indices are into tensors that are flattened to [vectors, D]."""

    to_lanes: Tensor  # the query in each place of [lanes, kv heads, seats * heads per kv head]
    to_rows: Tensor  # each row's heads in the output
    mask: Tensor


class DecodeBatch:
    """Rows that each continue an encoded prompt, or a segment that descends from one. Call `advance` before a pass."""

    def __init__(
        self,
        starts: Sequence[Segment],
        device: torch.device,
        backend: Backend,
        new_tokens: int,
        spent: Collection[Segment],
    ) -> None:
        """No row is fed more than `new_tokens`. Segments in `spent` lose their state as it is taken over."""
        self.device, self.backend, self.starts, self.spent = device, backend, list(starts), spent
        self.caches: dict[StateKey, LayerState] = {}  # such as keys and values, each [lanes, kv heads, capacity, D]
        self.recurrent: dict[StateKey, LayerState] = {}  # each [B, ...]
        paths, counts = [[*start.ancestors, start] for start in starts], Counter[Segment]()
        numbers: dict[tuple[Segment, int], int] = {}
        self.lanes = []  # of each row
        for prompt, *_ in paths:
            self.lanes.append(numbers.setdefault((prompt, counts[prompt] // backend.lane_rows), len(numbers)))
            counts[prompt] += 1
        self.past: list[dict[Segment, int]] = [{} for _ in numbers]  # each lane's segments, and their first slots
        self.used = [0] * len(numbers)
        for lane, path in zip(self.lanes, paths, strict=True):
            for segment in (segment for segment in path if segment not in self.past[lane]):
                self.past[lane][segment] = self.used[lane]
                self.used[lane] += len(segment)
        self.most_slots = max(self.used[lane] + rows * new_tokens for lane, rows in Counter(self.lanes).items())
        visible = torch.zeros(len(starts), min(max(self.used) + GROWTH, self.most_slots), dtype=torch.bool)
        for row, lane, path in zip(visible, self.lanes, paths, strict=True):
            for segment in path:
                row[self.past[lane][segment] :][: len(segment)] = True
        self.visible = visible.to(device)  # [B, capacity]
        self.positions = torch.tensor([start.next_position - 1 for start in starts], device=device)
        self._seat()

    @property
    def capacity(self) -> int:
        return self.visible.shape[1]

    def _seat(self) -> None:
        """Give each row a seat in its lane, and the slot before the one that it fills next."""
        self.sizes, seats = [0] * len(self.used), []
        for lane in self.lanes:
            seats.append(self.sizes[lane])
            self.sizes[lane] += 1
        grid = [[0] * max(self.sizes) for _ in self.sizes]  # an empty seat repeats row 0, and is not read
        table = []
        for row, (lane, seat) in enumerate(zip(self.lanes, seats, strict=True)):
            grid[lane][seat] = row
            table.append((lane, seat, self.sizes[lane], self.used[lane] - self.sizes[lane] + seat))
        self.lane, self.seat, self.stride, self.slot = torch.tensor(table, device=self.device).T  # each [B]
        self.grid = torch.tensor(grid, device=self.device)

    def keep(self, rows: list[int]) -> None:
        """Let all other rows leave the batch. A row that is named twice forks."""
        index = torch.tensor(rows, device=self.device)
        self.starts, self.lanes = [self.starts[row] for row in rows], [self.lanes[row] for row in rows]
        self.visible, self.positions = self.visible[index], self.positions[index]
        _change(self.recurrent, lambda tensor: tensor.index_select(0, index))
        live = sorted(set(self.lanes))
        if len(live) <= 0.75 * len(self.used):  # this copies the lanes that stay
            live_lanes = torch.tensor(live, device=self.device)
            _change(self.caches, lambda tensor: tensor.index_select(0, live_lanes))
            self.past, self.used = [self.past[lane] for lane in live], [self.used[lane] for lane in live]
            self.lanes = [live.index(lane) for lane in self.lanes]
        self._seat()

    def advance(self) -> Tensor:  # [1, B]: the positions of the tokens about to be fed
        self.used = [used + size for used, size in zip(self.used, self.sizes, strict=True)]
        self.length = max(self.used)  # the slots of the fullest lane
        if (lacking := self.length - self.capacity) > 0:
            more = min(lacking + max(GROWTH, self.capacity // 4), self.most_slots - self.capacity)
            self.visible = F.pad(self.visible, (0, more))
            _change(self.caches, lambda tensor: F.pad(tensor, (0, 0, 0, more)))
        self.slot, self.positions = self.slot + self.stride, self.positions + 1
        self.visible = self.visible.scatter(1, self.slot[:, None], True)
        self._plans: dict[tuple[int, int | None], _Plan] = {}  # by key heads and window
        self._new_slots: dict[int, Tensor] = {}  # by key heads: where a flattened cache takes each new vector
        return self.positions[None]

    def segment(self, row: int, ids: Sequence[int], whole: bool = False) -> Segment:
        """The first tokens that a row was fed, which are `ids`, encoded. With recurrent layers, all that it was fed."""
        start = self.starts[row]
        if not ids:
            return start
        past = start.start + len(start)
        slots = self.visible[row].nonzero()[0 if whole else past : past + len(ids), 0]
        state: dict[StateKey, LayerState] = {
            layer: type(cache)(*(tensor[self.lanes[row], None].index_select(2, slots) for tensor in cache))
            for layer, cache in self.caches.items()
        }
        state |= {layer: Recurrent(*(x[row, None].clone() for x in own)) for layer, own in self.recurrent.items()}
        own = Segment(torch.tensor(ids), start, state=state)
        return as_root([*own.ancestors, own], state) if whole else own

    def recurrent_state(self, layer: StateKey) -> Tensor:  # [B, ...]
        if layer not in self.recurrent:
            self.set_recurrent_state(layer, torch.cat([start.state[layer][0] for start in self.starts]))
            self._taken(layer)
        return self.recurrent[layer][0]

    def set_recurrent_state(self, layer: StateKey, value: Tensor) -> None:
        self.recurrent[layer] = Recurrent(value)

    def _taken(self, layer: StateKey) -> None:
        for segment in self.spent:
            del segment.state[layer]

    def append(self, layer: StateKey, new: LayerState) -> list[Tensor]:
        """Add each row's new token, [1, kv heads, B, D], to a cache, and return it as [lanes, kv heads, slots, D]."""
        _, kv_heads, _, size = new[0].shape
        if layer not in self.caches:
            self.caches[layer] = type(new)(*(self._filled(layer, n, like) for n, like in enumerate(new)))
            self._taken(layer)
        if kv_heads not in self._new_slots:
            lane_heads = self.lane[:, None] * kv_heads + torch.arange(kv_heads, device=self.device)
            self._new_slots[kv_heads] = (lane_heads * self.capacity + self.slot[:, None]).flatten()
        for cache, tensor in zip(self.caches[layer], new, strict=True):
            cache.view(-1, size).index_copy_(0, self._new_slots[kv_heads], _vectors(tensor))
        return [cache.narrow(2, 0, self.length) for cache in self.caches[layer]]

    def attend(
        self,
        layer: int,
        query: Tensor,  # [1, heads, B, D]
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        chosen: Tensor | None = None,  # [B, slots]: what each row attends to, where this layer picks that itself
    ) -> Tensor:  # [1, B, heads, D]
        (_, heads, rows, size), kv_heads = query.shape, key.shape[1]
        keys, values = self.append(layer, KeyValues(key, value))
        if (kv_heads, window) not in self._plans:
            self._plans[kv_heads, window] = self._plan(heads, kv_heads, window, query)
        plan = self._plans[kv_heads, window]
        mask = plan.mask if chosen is None else self._lane_mask(chosen, heads // kv_heads, query)
        queries = _vectors(query).index_select(0, plan.to_lanes).view(len(self.used), kv_heads, -1, size)
        output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return _vectors(output).index_select(0, plan.to_rows).view(1, rows, heads, size)

    def _filled(self, layer: StateKey, which: int, like: Tensor) -> Tensor:
        cache = like.new_zeros(len(self.past), like.shape[1], self.capacity, like.shape[3])
        for lane, segments in zip(cache, self.past, strict=True):
            for segment, first in segments.items():
                lane[:, first : first + len(segment)] = segment.state[layer][which][0]
        return cache

    def _plan(self, heads: int, kv_heads: int, window: int | None, like: Tensor) -> _Plan:
        head = torch.arange(heads, device=self.device).view(kv_heads, -1)
        kv_head, repeats, seats = torch.arange(kv_heads, device=self.device), head.shape[1], max(self.sizes)
        to_lanes = self.grid[:, None, :, None] * heads + head[:, None]
        to_rows = (self.lane * seats + self.seat)[:, None, None] * heads + head[0] * kv_heads + kv_head[:, None]
        visible = self.visible[:, : self.length]
        if window is not None:  # a row's slots are in the order of its tokens
            count = visible.cumsum(1)
            visible = visible & (count[:, -1:] - count < window)
        return _Plan(to_lanes.flatten(), to_rows.flatten(), self._lane_mask(visible, repeats, like))

    def _lane_mask(self, visible: Tensor, repeats: int, like: Tensor) -> Tensor:
        """Turn what each row sees, [B, slots], into an additive mask [lanes, 1, seats * repeats, slots]."""
        mask = torch.where(visible, 0.0, -torch.inf).to(like)
        return mask[self.grid.repeat_interleave(repeats, 1)][:, None]


def _vectors(x: Tensor) -> Tensor:  # [N, heads, T, D] -> [N * T * heads, D]
    return x.transpose(1, 2).reshape(-1, x.shape[-1])


def _change(states: dict[StateKey, LayerState], function: Callable[[Tensor], Tensor]) -> None:
    """Replace the tensors one layer at a time, so that memory never holds two copies of them all."""
    for layer, state in states.items():
        states[layer] = type(state)(*map(function, state))
