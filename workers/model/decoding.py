"""The layout of a decode batch: one new token per row, against each prompt's keys and values held once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.packing import KeyValues, LayerState, Recurrent, Segment

GROWTH = 32  # tokens by which the rows' own cache grows


class DecodeBatch:
    """Rows that each continue an encoded prompt, or a segment that descends from one. Call `advance` before a pass."""

    def __init__(self, starts: Sequence[Segment], device: torch.device) -> None:
        self.device = device
        self.paths = {start: [*start.ancestors, start] for start in starts}
        self.prompts = list(dict.fromkeys(path[0] for path in self.paths.values()))
        self.shared: dict[int, list[Tensor]] = {}  # per layer: the prompts' keys and values, [G, kv heads, P, D]
        self.own: dict[int, list[Tensor]] = {}  # per layer: the rows' keys and values, or their recurrent state
        self.recurrent: set[int] = set()
        earlier = {start: sum(map(len, path[1:])) for start, path in self.paths.items()}
        self.length = self.first = max(earlier.values())  # slots in use. Earlier turns end at `first`, padded in front
        index = {prompt: number for number, prompt in enumerate(self.prompts)}
        self.facts = {  # its group, its prompt's length, its empty slots, and slot 0's position
            start: (index[path[0]], len(path[0]), self.first - earlier[start], start.next_position - self.first)
            for start, path in self.paths.items()
        }
        self._place(list(starts))

    def _place(self, starts: list[Segment]) -> None:
        """Give each row a seat in the [G, seats] grid in which it meets its prompt."""
        taken, table = [0] * len(self.prompts), []
        for start in starts:
            group = self.facts[start][0]
            table.append((*self.facts[start], taken[group]))
            taken[group] += 1
        self.starts, self.seats = starts, max(taken)
        groups, self.prompt_lengths, self.empty, self.origins, seats = torch.tensor(table).to(self.device).T  # [B]
        self.cell = groups * self.seats + seats
        self.fills_grid = [row[0] * self.seats + row[-1] for row in table] == list(range(len(taken) * self.seats))

    def keep(self, rows: list[int]) -> None:
        """Let all other rows leave the batch. A row that is named twice forks."""
        index = torch.tensor(rows, device=self.device)
        for tensors in self.own.values():
            tensors[:] = [tensor.index_select(0, index) for tensor in tensors]
        self._place([self.starts[row] for row in rows])

    def advance(self) -> Tensor:  # [1, B]: the positions of the tokens about to be fed
        self.length += 1
        self._masks: dict[int | None, Tensor] = {}
        return (self.origins + self.length - 1)[None]

    def segment(self, row: int, ids: Sequence[int]) -> Segment:
        """The first tokens that a row was fed, which are `ids`, encoded. With recurrent layers, all that it was fed."""
        if not ids:
            return self.starts[row]
        state: dict[int, LayerState] = {
            layer: Recurrent(*(x[row, None].clone() for x in tensors))
            if layer in self.recurrent
            else KeyValues(*(x[row, None, :, self.first : self.first + len(ids)].clone() for x in tensors))
            for layer, tensors in self.own.items()
        }
        return Segment(torch.tensor(ids), self.starts[row], state=state)

    def recurrent_state(self, layer: int) -> list[Tensor]:
        """The rows' state in a linear-attention layer, which replaces the items of this list."""
        if layer not in self.own:
            self.recurrent.add(layer)
            self.own[layer] = [torch.cat([start.state[layer][n] for start in self.starts]) for n in (0, 1)]
        return self.own[layer]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:  # [1, heads, B, D] -> [1, B, heads, D]
        own_keys, own_values = self._append(layer, key[0].transpose(0, 1), value[0].transpose(0, 1))
        prompt_keys, prompt_values = self._shared(layer)
        rows, kv_heads, width = len(self.starts), key.shape[1], prompt_keys.shape[2]
        queries = query[0].transpose(0, 1).reshape(rows, kv_heads, -1, query.shape[-1]) * scale  # [B, kv, rep, D]

        to_prompt = self._from_grid(self._to_grid(queries) @ prompt_keys.mT)  # [B, kv, rep, P]
        scores = torch.cat([to_prompt, queries @ own_keys.mT], -1).float() + self._mask(width, window)
        on_prompt, on_own = scores.softmax(-1).to(query.dtype).split([width, self.length], -1)
        output = self._from_grid(self._to_grid(on_prompt) @ prompt_values) + on_own @ own_values
        return output.reshape(1, rows, query.shape[1], -1)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:  # [B, kv heads, D]
        if layer not in self.own:
            self.own[layer] = [x.new_zeros(*x.shape[:2], self.first, x.shape[2]) for x in (key, value)]
            for row, start in enumerate(self.starts):
                for n, tensor in enumerate(self.own[layer] if start.parent is not None else ()):
                    parts = [segment.state[layer][n][0] for segment in self.paths[start][1:]]
                    tensor[row, :, self.facts[start][2] :] = torch.cat(parts, 1)
        cache = self.own[layer]
        if cache[0].shape[2] < self.length:
            cache[:] = [F.pad(x, (0, 0, 0, max(GROWTH, self.length // 4))) for x in cache]
        for tensor, new in zip(cache, (key, value), strict=True):
            tensor[:, :, self.length - 1] = new
        return [tensor[:, :, : self.length] for tensor in cache]

    def _shared(self, layer: int) -> list[Tensor]:
        if layer not in self.shared:
            parts = ([prompt.state[layer][which][0].transpose(0, 1) for prompt in self.prompts] for which in (0, 1))
            self.shared[layer] = [pad_sequence(part, batch_first=True).transpose(1, 2).contiguous() for part in parts]
        return self.shared[layer]

    def _mask(self, width: int, window: int | None) -> Tensor:  # [B, 1, 1, P + length]
        if window not in self._masks:
            lengths = self.prompt_lengths[:, None]  # [B, 1]
            in_prompt = torch.arange(width, device=self.device).expand(len(lengths), -1)
            own = lengths + torch.arange(self.length, device=self.device) - self.empty[:, None]
            visible = torch.cat([in_prompt < lengths, own >= lengths], 1)
            if window is not None:
                visible &= own[:, -1:] - torch.cat([in_prompt, own], 1) < window
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]

    def _to_grid(self, x: Tensor) -> Tensor:  # [B, kv, rep, n] -> [G, kv, seats * rep, n]
        if not self.fills_grid:
            x = x.new_zeros(len(self.prompts) * self.seats, *x.shape[1:]).index_copy_(0, self.cell, x)
        return x.unflatten(0, (-1, self.seats)).transpose(1, 2).flatten(2, 3)

    def _from_grid(self, x: Tensor) -> Tensor:
        x = x.unflatten(2, (self.seats, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.fills_grid else x.index_select(0, self.cell)
