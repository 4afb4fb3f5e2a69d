"""Qwen3.5's linear-attention layers on a `Pack` or a `DecodeBatch`: a segment goes on from its parent's state."""

import importlib.util
import logging
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import LayerState, Pack, Recurrent, Segment

logger = logging.getLogger(__name__)
CHUNK = 64  # the kernels pad to this, so segments with as many chunks share a call for free


def wrap_recurrent_layers(model: nn.Module, kind: str | None) -> bool:
    """Whether the model has any. `kind` is the name of their class."""
    modules = [module for module in model.modules() if type(module).__name__ == kind]
    for module in modules:
        module.forward = partial(_forward, module)
    if modules and torch.cuda.is_available() and importlib.util.find_spec("fla") is None:
        logger.warning('Linear attention runs without its fused kernels. In the checkout: pip install ".[hybrid]"')
    return bool(modules)


def _forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:  # [1, T, H]
    hidden = hidden_states[0]
    decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    inputs = module.in_proj_qkv(hidden), decay, module.in_proj_b(hidden).sigmoid()  # each [T, ...]
    if isinstance(layout, Pack):
        output = _run_pack(module, layout, inputs)
    else:
        state = layout.recurrent_state(module.layer_idx)
        output, window, state[1] = _advance(module, [x[:, None] for x in inputs], state[0], state[1], decoding=True)
        state[0] = window[:, 1:]
    output = module.norm(output.reshape(-1, module.head_v_dim), module.in_proj_z(hidden).reshape(-1, module.head_v_dim))
    return module.out_proj(output.reshape(1, len(hidden), -1))


def _run_pack(module: Any, pack: Pack, inputs: tuple[Tensor, ...]) -> Tensor:  # [T, heads, D]
    layer, width = module.layer_idx, module.conv_kernel_size - 1
    own = dict(zip(pack.segments, zip(*(x.split(pack.lengths) for x in inputs), strict=True), strict=True))
    blank = Recurrent(
        inputs[0].new_zeros(1, width, module.conv_dim),
        inputs[1].new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim),
    )
    calls = defaultdict(list)
    for segment in pack.segments:
        calls[len(segment.ancestors), -(-len(segment) // CHUNK)].append(segment)
    outputs: dict[Segment, Tensor] = {}
    states: dict[Segment, LayerState] = {}
    for _, segments in sorted(calls.items()):  # parents first
        before = [blank if s.parent is None else states.get(s.parent) or s.parent.state[layer] for s in segments]
        # Padding has no decay and a zero gate, so it leaves the memory as it is.
        padded = [pad_sequence([own[segment][n] for segment in segments], batch_first=True) for n in range(3)]
        window, memory = (torch.cat(parts) for parts in zip(*before, strict=True))
        output, window, memory = _advance(module, padded, window, memory)
        for row, segment in enumerate(segments):
            outputs[segment] = output[row, : len(segment)]
            states[segment] = Recurrent(window[row, None, len(segment) :][:, :width].clone(), memory[row, None])
    pack.share(layer, [states[segment] for segment in pack.segments])
    return torch.cat([outputs[segment] for segment in pack.segments])


def _advance(
    module: Any, inputs: list[Tensor], window: Tensor, memory: Tensor, decoding: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The output [B, T, heads, D], all of the convolution's inputs, and the memory after the last token."""
    mixed, decay, gate = inputs
    window = torch.cat([window, mixed], 1)
    mixed = F.silu(F.conv1d(window.mT, module.conv1d.weight, groups=module.conv_dim)).mT
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    repeats = module.num_v_heads // module.num_k_heads
    query, key = (x.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, 2) for x in (query, key))
    rule = module.recurrent_gated_delta_rule if decoding else module.chunk_gated_delta_rule  # fla's, if installed
    options = {"initial_state": memory, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    output, memory = rule(query, key, value.unflatten(-1, (module.num_v_heads, -1)), g=decay, beta=gate, **options)
    return output, window, memory
