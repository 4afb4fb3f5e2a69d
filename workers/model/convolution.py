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
from orarl.workers.model.packing import Pack, Recurrent, Segment

# It maps [B, history + T, channels] to [B, T, channels]: one output for each input that has a full history.
WindowFunction = Callable[[Tensor], Tensor]


def short_convolution_forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:
    """Compute LFM's gated short convolution, from [1, T, H] to [1, T, H]."""
    input_gate, output_gate, inputs = module.in_proj(hidden_states[0]).chunk(3, dim=-1)
    convolved = convolve(layout, module.layer_idx, module.conv, input_gate * inputs)
    return module.out_proj(output_gate * convolved)[None]


def convolve(layout: Pack | DecodeBatch, layer: int, convolution: Any, inputs: Tensor) -> Tensor:
    """Apply a causal, depthwise `nn.Conv1d` to inputs of shape [T, channels]."""
    history = convolution.kernel_size[0] - 1
    return slide_window(layout, layer, inputs, history, partial(_depthwise, convolution))


def _depthwise(convolution: Any, inputs: Tensor) -> Tensor:
    return F.conv1d(inputs.mT, convolution.weight, convolution.bias, groups=convolution.groups).mT


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's number
def slide_window(
    layout: Pack | DecodeBatch, layer: int, inputs: Tensor, history: int, function: WindowFunction
) -> Tensor:
    """Apply `function` to each of the inputs [T, channels] and the `history` before it. Zeros precede a prompt."""
    key = layer, "window"
    if isinstance(layout, DecodeBatch):
        window = torch.cat([layout.recurrent_state(key), inputs[:, None]], dim=1)  # [B, history + 1, channels]
        layout.set_recurrent_state(key, window[:, 1:])
        return function(window)[:, 0]

    if ("windows", history) not in layout.plans:
        layout.plans["windows", history] = _WindowIndex(layout, history, inputs.device)
    index = layout.plans["windows", history]
    channels = inputs.shape[1]
    kept = [parent.state[key][0][0] for parent in index.earlier_parents]
    table = torch.cat([inputs.new_zeros(history, channels), *kept, inputs])
    last_inputs = table.index_select(0, index.last_inputs).view(-1, 1, history, channels)
    layout.share(key, [Recurrent(window) for window in last_inputs.unbind()])
    outputs = function(table.index_select(0, index.line)[None])[0]
    return outputs.index_select(0, index.outputs)


class _WindowIndex:
    """The indices with which one call of a window function serves a whole pack. All layers of a pass share them.

    They point into a table of inputs: a window of zeros, the windows that earlier passes kept, and the pack's tokens.
    From the table we gather one line, in which each segment follows its parent's last inputs. The outputs that span
    two segments of that line mean nothing, and are dropped.
    """

    def __init__(self, pack: Pack, history: int, device: torch.device) -> None:
        self.earlier_parents = pack.earlier_parents()
        rows: dict[Segment | None, Tensor] = {}  # each segment's rows of the table, with its history before them
        for number, parent in enumerate([None, *self.earlier_parents]):
            rows[parent] = torch.arange(history) + number * history
        first_token = history * len(rows)

        outputs = []
        for number, (segment, tokens) in enumerate(pack.token_indices().items()):
            rows[segment] = torch.cat([rows[segment.parent][-history:], first_token + tokens])
            outputs.append(tokens + number * history)
        self.line = torch.cat([rows[segment] for segment in pack.segments]).to(device)
        self.outputs = torch.cat(outputs).to(device)
        self.last_inputs = torch.cat([rows[segment][-history:] for segment in pack.segments]).to(device)
