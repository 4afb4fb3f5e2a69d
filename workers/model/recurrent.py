"""Qwen3.5's linear-attention layers on a `Pack` or a `DecodeBatch`: a segment goes on from its parent's state."""

from collections import defaultdict
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Pack, Recurrent, Segment

CHUNK = 64  # the kernels pad to this, so segments with as many chunks share a padded call for free


def wrap_recurrent_layers(model: nn.Module, kind: str | None) -> bool:
    """Whether the model has any. `kind` is the name of their class."""
    modules = [module for module in model.modules() if type(module).__name__ == kind]
    for module in modules:
        module.forward = partial(_forward, module)
    return bool(modules)


def _forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:  # [1, T, H]
    hidden = hidden_states.squeeze(0)
    decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    inputs = module.in_proj_qkv(hidden), decay, module.in_proj_b(hidden).sigmoid()  # each [T, ...]
    return module.out_proj(_mix(module, layout, module.in_proj_z(hidden), *inputs))


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's number
def _mix(module: Any, layout: Pack | DecodeBatch, output_gate: Tensor, *inputs: Tensor) -> Tensor:
    output = _run_pack(module, layout, *inputs) if isinstance(layout, Pack) else _run_step(module, layout, *inputs)
    output = module.norm(output.reshape(-1, module.head_v_dim), output_gate.reshape(-1, module.head_v_dim))
    return output.reshape(1, len(output_gate), -1)


def _run_step(module: Any, batch: DecodeBatch, mixed: Tensor, decay: Tensor, gate: Tensor) -> Tensor:
    state = batch.recurrent_state(module.layer_idx)
    window = torch.cat([state[0], mixed[:, None]], 1)
    rule = batch.backend.delta_rule(module, decoding=True)
    output, memory = _advance(module, rule, _convolve(module, window), decay[:, None], gate[:, None], state[1])
    state[:] = window[:, 1:], memory
    return output


class _Call(NamedTuple):
    """Segments that the delta rule takes together, as their parents are done."""

    shape: torch.Size  # [segments, longest] if they are padded, and [1, tokens] if they lie end to end
    parents: Tensor  # the memory that each starts from
    options: dict[str, Tensor]


class _Plan:
    """Where things lie, for all layers of a pass. Windows and memories are numbered: a blank one, those that earlier
    passes kept, and then the pack's own."""

    def __init__(self, pack: Pack, width: int, device: torch.device) -> None:
        parents = dict.fromkeys(segment.parent for segment in pack.segments)
        self.earlier = [parent for parent in parents if parent is not None and parent not in pack.segments]
        numbers: dict[Segment | None, int] = {segment: n for n, segment in enumerate([None, *self.earlier])}
        tokens = dict(zip(pack.segments, torch.arange(pack.bounds[-1]).split(pack.lengths), strict=True))

        # The convolution runs once, over each segment with its parent's last inputs before it.
        lines = {segment: torch.arange(width) + n * width for segment, n in numbers.items()}
        for segment, own in tokens.items():
            lines[segment] = torch.cat([lines[segment.parent][-width:], own + width * len(numbers)])
        self.lines = torch.cat([lines[segment] for segment in tokens]).to(device)
        self.windows = torch.cat([lines[segment][-width:] for segment in tokens]).to(device)
        convolved = torch.cat([own + n * width for n, own in enumerate(tokens.values())])

        packs, together = pack.backend.packs_sequences, defaultdict(list)
        for segment in tokens:
            together[len(segment.ancestors), 0 if packs else -(-len(segment) // CHUNK)].append(segment)
        self.calls, places = [], []
        for _, segments in sorted(together.items()):  # parents first
            rows, bounds = [tokens[s] for s in segments], torch.tensor([0, *accumulate(map(len, segments))])
            grid = torch.cat(rows)[None] if packs else pad_sequence(rows, batch_first=True, padding_value=-1)
            options = {"cu_seqlens": bounds.to(device), "cu_seqlens_cpu": bounds} if packs else {}
            self.calls.append(
                _Call(grid.shape, torch.tensor([numbers[s.parent] for s in segments]).to(device), options)
            )
            numbers |= {segment: len(numbers) + n for n, segment in enumerate(segments)}
            places.append(grid.flatten())
        order = torch.cat(places)
        self.memories = [numbers[segment] for segment in tokens]
        self.tokens, self.convolved = order.clamp(min=0).to(device), convolved[order].to(device)
        self.real, self.back = (order >= 0)[:, None].to(device), order.argsort()[-len(convolved) :].to(device)


def _run_pack(module: Any, pack: Pack, mixed: Tensor, decay: Tensor, gate: Tensor) -> Tensor:  # [T, heads, D]
    layer, width = module.layer_idx, module.conv_kernel_size - 1
    if "recurrent" not in pack.plans:
        pack.plans["recurrent"] = _Plan(pack, width, mixed.device)
    plan, rule = pack.plans["recurrent"], pack.backend.delta_rule(module, decoding=False)
    before = [segment.state[layer] for segment in plan.earlier]
    mixed = torch.cat([mixed.new_zeros(width, module.conv_dim), *(state.window.squeeze(0) for state in before), mixed])
    windows = mixed.index_select(0, plan.windows).view(-1, 1, width, module.conv_dim).unbind()
    mixed = _convolve(module, mixed.index_select(0, plan.lines)[None]).squeeze(0).index_select(0, plan.convolved)
    # Padding has no decay and a zero gate, so it leaves the memory as it is.
    decay, gate = (x.index_select(0, plan.tokens) * plan.real for x in (decay, gate))

    blank = decay.new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    memories, outputs = [blank, *(state.memory for state in before)], []
    sizes = [call.shape.numel() for call in plan.calls]
    for call, *inputs in zip(plan.calls, *(x.split(sizes) for x in (mixed, decay, gate)), strict=True):
        start = torch.cat(memories).index_select(0, call.parents)
        mixed, decay, gate = (x.unflatten(0, call.shape) for x in inputs)
        output, memory = _advance(module, rule, mixed, decay, gate, start, **call.options)
        memories.append(memory)
        outputs.append(output.flatten(0, 1))
    ends = [memory for part in memories for memory in part.split(1)]
    pack.share(layer, [Recurrent(window, ends[n]) for window, n in zip(windows, plan.memories, strict=True)])
    return torch.cat(outputs).index_select(0, plan.back)


def _convolve(module: Any, inputs: Tensor) -> Tensor:  # [B, kernel - 1 + T, channels] -> [B, T, channels]
    return F.silu(F.conv1d(inputs.mT, module.conv1d.weight, groups=module.conv_dim)).mT


def _advance(
    module: Any, rule: Any, mixed: Tensor, decay: Tensor, gate: Tensor, memory: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output [B, T, heads, D], and the memory after each sequence's last token."""
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    repeats = module.num_v_heads // module.num_k_heads
    query, key = (x.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, 2) for x in (query, key))
    options |= {"initial_state": memory, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value.unflatten(-1, (module.num_v_heads, -1)), g=decay, beta=gate, **options)
