"""Qwen's linear attention, the gated delta rule, on a `Pack` or a `DecodeBatch`.

Linear attention has no KV cache. It carries one state of fixed size from token to token, as an RNN does. So in a
prefix tree, each segment starts from the final state of its parent, and gradients flow back through that state.

The kernel takes a batch of sequences and an initial state for each. A child needs its parent's result, so a pack takes
one call for each depth of its tree. `_Schedule` holds the index tensors that move the tokens into those calls and back.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orarl.workers.model.convolution import convolve
from orarl.workers.model.decoding import DecodeBatch
from orarl.workers.model.packing import Pack, RecurrentState, Segment
from orarl.workers.model.transfer import to_device

KERNEL_CHUNK_TOKENS = 64  # the kernels pad every sequence to a multiple of this
PADDING = -1  # in place of a token's index

DeltaRule = Callable[..., tuple[Tensor, Tensor]]  # a kernel, which returns its outputs and its final states


def delta_net_forward(module: Any, hidden_states: Tensor, *, layout: Pack | DecodeBatch, **_: Any) -> Tensor:
    """Compute a gated delta-rule layer, from [1, T, H] to [1, T, H]. This replaces the module's `forward`."""
    hidden = hidden_states.squeeze(0)
    decay_rate = module.A_log.float().exp()
    log_decay = -decay_rate * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)  # [T, heads]
    qkv = module.in_proj_qkv(hidden)  # [T, channels]
    beta = module.in_proj_b(hidden).sigmoid()  # [T, heads]: how strongly each token writes to the state
    mixed = _mix_tokens(module, layout, qkv, log_decay, beta, module.in_proj_z(hidden))
    return module.out_proj(mixed)


@torch.compiler.disable  # compiled code must depend on neither the layout nor the layer's index
def _mix_tokens(
    module: Any, layout: Pack | DecodeBatch, qkv: Tensor, log_decay: Tensor, beta: Tensor, output_gate: Tensor
) -> Tensor:  # [1, T, heads * D]
    qkv = F.silu(convolve(layout, module.layer_idx, module.conv1d, qkv))
    if isinstance(layout, Pack):
        output = _run_pack(module, layout, qkv, log_decay, beta)
    else:
        output = _run_decode_step(module, layout, qkv, log_decay, beta)
    output = module.norm(output.reshape(-1, module.head_v_dim), output_gate.reshape(-1, module.head_v_dim))
    return output.reshape(1, len(output_gate), -1)


def _run_decode_step(module: Any, batch: DecodeBatch, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Advance each row's state by one token. To the kernel, these are B sequences of length 1."""
    output, state = _call_kernel(
        module,
        batch.backend.delta_rule(module, decoding=True),
        qkv=qkv[:, None],
        log_decay=log_decay[:, None],
        beta=beta[:, None],
        initial_state=batch.get_recurrent_state(module.layer_idx),
    )
    batch.set_recurrent_state(module.layer_idx, state)
    return output


class _KernelCall(NamedTuple):
    """One call of the kernel, on segments whose parents are all done."""

    shape: torch.Size  # [segments, longest] if they are padded, or [1, tokens] if they lie end to end
    initial_states: Tensor  # [segments]: the index of the state that each starts from
    options: dict[str, Tensor]  # where sequences that lie end to end begin


class _Schedule:
    """The kernel calls for a pack, and the index tensors that serve them. All layers of a forward pass share it.

    States are indexed in the order in which they become known. State 0 is all zeros, and starts a root. Then come the
    states of prefilled parents, and then the final states that the calls return.

    Take a prompt P with the responses A and B, on a backend that pads:

        pack             P P P A B B
        token index      0 1 2 3 4 5

        call 1           [[0, 1, 2]]           starts from states [0], and returns state 1
        call 2           [[3, pad], [4, 5]]    starts from states [1, 1], and returns states 2 and 3

    Flattened and joined, the calls have 7 cells:

        cell             0 1 2 3 4 5 6
        token_of_cell    0 1 2 3 0 4 5         gathers the inputs; the padding reads token 0
        is_token         1 1 1 1 0 1 1         keeps the padding from changing the state
        cell_of_token    0 1 2 3 5 6           gathers the outputs back into the pack's order
        final_states     1 2 3                 the states of P, A and B

    A backend that packs sequences needs no padding. Its call 2 is [[3, 4, 5]], with `cu_seqlens` [0, 1, 3].
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.prefilled_parents = pack.prefilled_parents()
        state_indices: dict[Segment | None, int] = {None: 0}
        for parent in self.prefilled_parents:
            state_indices[parent] = len(state_indices)

        token_indices = pack.token_indices()
        self.calls: list[_KernelCall] = []
        cells = []
        for segments in _group_into_calls(pack):
            sequences = [token_indices[segment] for segment in segments]
            if pack.backend.packs_sequences:
                grid = torch.cat(sequences)[None]
                bounds = torch.tensor(list(accumulate(map(len, segments), initial=0)))
                options = {"cu_seqlens": to_device(bounds, device), "cu_seqlens_cpu": bounds}
            else:
                grid = pad_sequence(sequences, batch_first=True, padding_value=PADDING)
                options = {}
            initial_states = torch.tensor([state_indices[segment.parent] for segment in segments])
            self.calls.append(_KernelCall(grid.shape, to_device(initial_states, device), options))
            cells.append(grid.flatten())
            for segment in segments:
                state_indices[segment] = len(state_indices)

        token_of_cell = torch.cat(cells)
        self.token_of_cell = to_device(token_of_cell.clamp(min=0), device)
        self.is_token = to_device((token_of_cell != PADDING)[:, None], device)
        # Sorting the cells by their token puts the padding first, and then tokens 0 to T - 1.
        n_tokens = pack.bounds[-1]
        self.cell_of_token = to_device(token_of_cell.argsort()[-n_tokens:], device)
        self.final_states = [state_indices[segment] for segment in pack.segments]


def _group_into_calls(pack: Pack) -> list[list[Segment]]:
    """Group the segments by depth, parents first.

    Where a call is padded, they are also grouped by their number of kernel chunks. That padding costs nothing, since
    the kernel would add it anyway.
    """
    groups = defaultdict(list)
    for segment in pack.segments:
        depth = len(segment.ancestors)
        n_chunks = 0 if pack.backend.packs_sequences else math.ceil(len(segment) / KERNEL_CHUNK_TOKENS)
        groups[depth, n_chunks].append(segment)
    return [groups[key] for key in sorted(groups)]


def _run_pack(module: Any, pack: Pack, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:  # [T, heads, D]
    """Run the kernel over a prefix tree, and record each segment's final state."""
    layer = module.layer_idx
    device = qkv.device
    schedule = pack.cached(_Schedule, lambda: _Schedule(pack, device))
    kernel = pack.backend.delta_rule(module, decoding=False)

    # From the pack's order to the cells. Padding gets no decay and a beta of 0, so it leaves the state as it is.
    call_sizes = [call.shape.numel() for call in schedule.calls]
    qkv_by_call = qkv.index_select(0, schedule.token_of_cell).split(call_sizes)
    log_decay_by_call = (log_decay.index_select(0, schedule.token_of_cell) * schedule.is_token).split(call_sizes)
    beta_by_call = (beta.index_select(0, schedule.token_of_cell) * schedule.is_token).split(call_sizes)

    # Joined along their first axis, these are the states in the order of their indices.
    state_batches = [log_decay.new_zeros(1, module.num_v_heads, module.head_k_dim, module.head_v_dim)]
    state_batches += [parent.state[layer][0] for parent in schedule.prefilled_parents]
    outputs = []
    for index, call in enumerate(schedule.calls):
        output, final_states = _call_kernel(
            module,
            kernel,
            initial_state=torch.cat(state_batches).index_select(0, call.initial_states),
            qkv=qkv_by_call[index].unflatten(0, call.shape),
            log_decay=log_decay_by_call[index].unflatten(0, call.shape),
            beta=beta_by_call[index].unflatten(0, call.shape),
            **call.options,
        )
        state_batches.append(final_states)
        outputs.append(output.flatten(0, 1))

    states = [state for batch in state_batches for state in batch.split(1)]
    pack.record_states(layer, [RecurrentState(states[index]) for index in schedule.final_states])
    return torch.cat(outputs).index_select(0, schedule.cell_of_token)


def _call_kernel(
    module: Any,
    kernel: DeltaRule,
    *,
    qkv: Tensor,  # [sequences, tokens, channels]
    log_decay: Tensor,  # [sequences, tokens, heads]
    beta: Tensor,
    initial_state: Tensor,  # [sequences, heads, key size, value size]
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Return the outputs [sequences, tokens, heads, D], and the state after each sequence's last token."""
    query, key, value = qkv.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
    repeats = module.num_v_heads // module.num_k_heads
    query = query.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, dim=2)
    key = key.unflatten(-1, (module.num_k_heads, -1)).repeat_interleave(repeats, dim=2)
    value = value.unflatten(-1, (module.num_v_heads, -1))
    return kernel(
        query,
        key,
        value,
        g=log_decay,
        beta=beta,
        initial_state=initial_state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        **options,
    )
