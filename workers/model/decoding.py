"""The layout of a decode batch: one new token per row, against each prompt's keys and values held once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.packing import Segment

GROWTH = 32  # tokens by which the rows' own cache grows


class DecodeBatch:
    """Rows that each continue one encoded prompt. Call `advance` before every pass."""

    def __init__(self, prompts: Sequence[Segment], device: torch.device) -> None:
        self.device = device
        self.prompts = list(dict.fromkeys(prompts))
        index = {prompt: number for number, prompt in enumerate(self.prompts)}
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in self.prompts], device=device)  # [G]
        self.next_positions = torch.tensor([prompt.next_position for prompt in self.prompts], device=device)  # [G]
        self.shared: dict[int, list[Tensor]] = {}  # per layer: keys and values, [G, kv heads, P, D]
        self.own: dict[int, list[Tensor]] = {}  # per layer: keys and values, [B, kv heads, capacity, D]
        self.length = 0  # tokens that each row has been fed
        self._place([index[prompt] for prompt in prompts])

    def _place(self, groups: list[int]) -> None:
        """Give each row a seat in the [G, seats] grid in which it meets its prompt."""
        taken, seats = [0] * len(self.prompts), []
        for group in groups:
            seats.append(taken[group])
            taken[group] += 1
        self.groups, self.seats = groups, max(taken)
        self.group = torch.tensor(groups, device=self.device)  # [B]
        self.cell = self.group * self.seats + torch.tensor(seats, device=self.device)  # [B]

    def keep(self, rows: list[int]) -> None:
        """Let all other rows leave the batch. A row that is named twice forks."""
        index = torch.tensor(rows, device=self.device)
        for tensors in self.own.values():
            tensors[:] = [tensor[index] for tensor in tensors]
        self._place([self.groups[row] for row in rows])

    def advance(self) -> Tensor:  # [1, B]: the positions of the tokens about to be fed
        self.length += 1
        self._masks: dict[int | None, Tensor] = {}
        return (self.next_positions[self.group] + self.length - 1)[None]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:  # [1, heads, B, D] -> [1, B, heads, D]
        own_keys, own_values = self._append(layer, key[0].transpose(0, 1), value[0].transpose(0, 1))
        prompt_keys, prompt_values = self._shared(layer)
        rows, kv_heads, width = len(self.groups), key.shape[1], prompt_keys.shape[2]
        queries = query[0].transpose(0, 1).reshape(rows, kv_heads, -1, query.shape[-1]) * scale  # [B, kv, rep, D]

        to_prompt = self._from_grid(self._to_grid(queries) @ prompt_keys.mT)  # [B, kv, rep, P]
        scores = torch.cat([to_prompt, queries @ own_keys.mT], -1).float() + self._mask(width, window)
        on_prompt, on_own = scores.softmax(-1).to(query.dtype).split([width, self.length], -1)
        output = self._from_grid(self._to_grid(on_prompt) @ prompt_values) + on_own @ own_values
        return output.reshape(1, rows, query.shape[1], -1)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:  # [B, kv heads, D]
        cache = self.own.setdefault(layer, [x[:, :, None][:, :, :0] for x in (key, value)])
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
            lengths = self.prompt_lengths[self.group, None]  # [B, 1]
            in_prompt = torch.arange(width, device=self.device).expand(len(lengths), -1)
            own = lengths + torch.arange(self.length, device=self.device)
            visible = F.pad(in_prompt < lengths, (0, self.length), value=True)
            if window is not None:
                visible &= own[:, -1:] - torch.cat([in_prompt, own], 1) < window
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._masks[window]

    def _to_grid(self, x: Tensor) -> Tensor:  # [B, kv, rep, n] -> [G, kv, seats * rep, n]
        grid = x.new_zeros(len(self.prompts) * self.seats, *x.shape[1:]).index_copy_(0, self.cell, x)
        return grid.unflatten(0, (-1, self.seats)).transpose(1, 2).flatten(2, 3)

    def _from_grid(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.seats, -1)).transpose(1, 2).flatten(0, 1).index_select(0, self.cell)
