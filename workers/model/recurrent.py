"""Qwen's linear-attention layers on a `Pack` or a `DecodeBatch`: a segment goes on from its parent's memory."""

from collections import defaultdict
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.convolution import convolve
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Pack, Recurrent, Segment

CHUNK = 64  # the kernels pad to this, so segments with as many chunks share a padded call for free


def delta_net_forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:
    """Compute a gated delta-rule layer, from [1, T, H] to [1, T, H]."""
    hidden = hidden_states.squeeze(0)
    decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    inputs = module.in_proj_qkv(hidden), decay, module.in_proj_b(hidden).sigmoid()  # each [T, ...]
    return module.out_proj(_mix(module, layout, module.in_proj_z(hidden), *inputs))


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's number
def _mix(
    module: Any, layout: Pack | DecodeBatch, output_gate: Tensor, mixed: Tensor, decay: Tensor, gate: Tensor
) -> Tensor:
    mixed = F.silu(convolve(layout, module.layer_idx, module.conv1d, mixed))
    if isinstance(layout, Pack):
        output = _run_pack(module, layout, mixed, decay, gate)
    else:
        output = _run_step(module, layout, mixed, decay, gate)
    output = module.norm(output.reshape(-1, module.head_v_dim), output_gate.reshape(-1, module.head_v_dim))
    return output.reshape(1, len(output_gate), -1)


def _run_step(module: Any, batch: DecodeBatch, mixed: Tensor, decay: Tensor, gate: Tensor) -> Tensor:
    rule = batch.backend.delta_rule(module, decoding=True)
    memory = batch.recurrent_state(module.layer_idx)
    output, memory = _advance(module, rule, mixed[:, None], decay[:, None], gate[:, None], memory)
    batch.set_recurrent_state(module.layer_idx, memory)
    return output


class _Call(NamedTuple):
    """Segments that the delta rule takes together, as their parents are done."""

    shape: torch.Size  # [segments, longest] if they are padded, and [1, tokens] if they lie end to end
    parents: Tensor  # the memory that each starts from
    options: dict[str, Tensor]


class _Plan:
    """The calls of the delta rule that a pack needs, for all layers of a pass.

    Memories are numbered: a blank one, those that earlier passes kept, and then those that the calls return.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.earlier_parents = pack.earlier_parents()
        numbers: dict[Segment | None, int] = {segment: n for n, segment in enumerate([None, *self.earlier_parents])}
        tokens = pack.token_indices()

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
        order = torch.cat(places)  # the pack's token in each place of the calls, or -1 for padding
        self.memories = [numbers[segment] for segment in tokens]
        self.tokens = order.clamp(min=0).to(device)
        self.real = (order >= 0)[:, None].to(device)
        self.back = order.argsort()[-pack.bounds[-1] :].to(device)  # each token's place among the calls' outputs


def _run_pack(module: Any, pack: Pack, mixed: Tensor, decay: Tensor, gate: Tensor) -> Tensor:  # [T, heads, D]
    layer = module.layer_idx
    if "recurrent" not in pack.plans:
        pack.plans["recurrent"] = _Plan(pack, mixed.device)
    plan, rule = pack.plans["recurrent"], pack.backend.delta_rule(module, decoding=False)
    mixed = mixed.index_select(0, plan.tokens)
    # Padding has no decay and a zero gate, so it leaves the memory as it is.
    decay, gate = (x.index_select(0, plan.tokens) * plan.real for x in (decay, gate))

    blank = decay.new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    memories = [blank, *(parent.state[layer][0] for parent in plan.earlier_parents)]
    outputs = []
    sizes = [call.shape.numel() for call in plan.calls]
    for call, *inputs in zip(plan.calls, *(x.split(sizes) for x in (mixed, decay, gate)), strict=True):
        start = torch.cat(memories).index_select(0, call.parents)
        mixed, decay, gate = (x.unflatten(0, call.shape) for x in inputs)
        output, memory = _advance(module, rule, mixed, decay, gate, start, **call.options)
        memories.append(memory)
        outputs.append(output.flatten(0, 1))
    ends = [memory for part in memories for memory in part.split(1)]
    pack.share(layer, [Recurrent(ends[number]) for number in plan.memories])
    return torch.cat(outputs).index_select(0, plan.back)


def _advance(
    module: Any, rule: Any, mixed: Tensor, decay: Tensor, gate: Tensor, memory: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output [B, T, heads, D], and the memory after each sequence's last token."""
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    repeats = module.num_v_heads // module.num_k_heads
    query, key = (x.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, 2) for x in (query, key))
    options |= {"initial_state": memory, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value.unflatten(-1, (module.num_v_heads, -1)), g=decay, beta=gate, **options)
