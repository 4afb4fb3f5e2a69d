"""Layers that see a token and the few before it, on a `Pack` or a `DecodeBatch`.

The tokens before a segment's first are the last of its parent. So each segment keeps its last inputs as its state.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Pack, RecurrentState, Segment
from orarl.workers.model.transfer import to_device

# It maps [B, history + T, channels] to [B, T, channels]: one output for each input that has a full history.
WindowFunction = Callable[[Tensor], Tensor]


def short_convolution_forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:
    """Compute LFM's gated short convolution, from [1, T, H] to [1, T, H]. This replaces the module's `forward`."""
    input_gate, output_gate, inputs = module.in_proj(hidden_states[0]).chunk(3, dim=-1)
    convolved = convolve(layout, module.layer_idx, module.conv, input_gate * inputs)
    return module.out_proj(output_gate * convolved)[None]


def convolve(layout: Pack | DecodeBatch, layer: int, convolution: Any, inputs: Tensor) -> Tensor:
    """Apply a causal, depthwise `nn.Conv1d` to inputs of shape [T, channels]."""
    history = convolution.kernel_size[0] - 1
    return slide_window(layout, layer, inputs, history, partial(_convolve_unpadded, convolution))


def _convolve_unpadded(convolution: Any, inputs: Tensor) -> Tensor:
    return F.conv1d(inputs.mT, convolution.weight, convolution.bias, groups=convolution.groups).mT


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's index
def slide_window(
    layout: Pack | DecodeBatch, layer: int, inputs: Tensor, history: int, function: WindowFunction
) -> Tensor:
    """Apply `function` to each of the inputs [T, channels] and the `history` before it. Zeros precede a prompt."""
    key = (layer, "window")
    if isinstance(layout, DecodeBatch):
        window = torch.cat([layout.get_recurrent_state(key), inputs[:, None]], dim=1)  # [B, history + 1, channels]
        layout.set_recurrent_state(key, window[:, 1:])
        return function(window)[:, 0]

    indices = layout.cached((_WindowIndices, history), partial(_WindowIndices, layout, history, inputs.device))
    channels = inputs.shape[1]
    prefilled_windows = [parent.state[key][0][0] for parent in indices.prefilled_parents]  # each [history, channels]
    table = torch.cat([inputs.new_zeros(history, channels), *prefilled_windows, inputs])

    last_inputs = table.index_select(0, indices.last_inputs).view(-1, 1, history, channels)
    layout.record_states(key, [RecurrentState(window) for window in last_inputs.unbind()])

    sequence = table.index_select(0, indices.sequence)
    return function(sequence[None])[0].index_select(0, indices.outputs)


class _WindowIndices:
    """The indices with which one call of a window function serves a whole pack. All layers share them.

    They point into a table of inputs: a window of zeros, the windows of prefilled parents, and the pack's tokens. From
    the table we gather one sequence, in which each segment follows its parent's last inputs. Take a history of 2, and a
    prompt p0 p1 p2 with the responses a0 and b0 b1:

        table index    0  1  2  3  4  5  6  7
        table          0  0 p0 p1 p2 a0 b0 b1

        sequence       0  1  2  3  4 | 3  4  5 | 3  4  6  7      that is, 0 0 p0 p1 p2 | p1 p2 a0 | p1 p2 b0 b1
        outputs        0  1  2 | 5 | 8  9                        output i is for the window that starts at i
        last_inputs    3  4 | 4  5 | 6  7                        each segment's state

    The other outputs are of windows that span two segments. They mean nothing, and are dropped.
    """

    def __init__(self, pack: Pack, history: int, device: torch.device) -> None:
        self.prefilled_parents = pack.prefilled_parents()
        table_rows: dict[Segment | None, Tensor] = {}  # of each segment's tokens, with their history before them
        for index, parent in enumerate([None, *self.prefilled_parents]):
            table_rows[parent] = torch.arange(history) + index * history
        first_token_row = history * len(table_rows)

        outputs = []
        for index, (segment, tokens) in enumerate(pack.token_indices().items()):
            parent_window = table_rows[segment.parent][-history:]
            table_rows[segment] = torch.cat([parent_window, first_token_row + tokens])
            outputs.append(tokens + index * history)
        self.sequence = to_device(torch.cat([table_rows[segment] for segment in pack.segments]), device)
        self.outputs = to_device(torch.cat(outputs), device)
        self.last_inputs = to_device(torch.cat([table_rows[segment][-history:] for segment in pack.segments]), device)
