"""Plain versions of CUDA's kernels, with their calling conventions. They test our layouts, and not the kernels."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from orarl.workers.backends import Backend, FlashBackend


def _attend(query, key, value, query_bounds, key_bounds, max_queries, max_keys, *, scale, left, right):
    """Compute variable-length causal attention, one sequence at a time. Tensors are [tokens, heads, D]."""
    assert query_bounds.dtype == torch.int32
    assert key_bounds.dtype == torch.int32
    assert max_queries == query_bounds.diff().max()
    assert max_keys == key_bounds.diff().max()
    assert right == 0

    outputs = []
    sequences = zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True)
    for (query_start, query_end), (key_start, key_end) in sequences:
        # The mask is aligned at the last query and the last key.
        distance = torch.arange(query_start - query_end, 0)[:, None] - torch.arange(key_start - key_end, 0)
        mask = distance >= 0
        if left >= 0:
            mask &= distance <= left
        output = F.scaled_dot_product_attention(
            query[query_start:query_end].transpose(0, 1),
            key[key_start:key_end].transpose(0, 1),
            value[key_start:key_end].transpose(0, 1),
            mask,
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def _flash_forward(query, key, value, *others, scale, window_size_left, window_size_right):
    layout = others[:4]  # the two bounds and the two longest lengths
    output = _attend(query, key, value, *layout, scale=scale, left=window_size_left, right=window_size_right)
    log_sum_exp = torch.zeros(output.shape[1], len(output))
    return output, log_sum_exp, torch.empty(0), torch.empty(0), torch.empty(0)


def _flash_backward(
    grad, query, key, value, _output, _log_sum_exp, *others, scale, window_size_left, window_size_right
):
    layout = others[:4]
    # Kernels run below autograd, so it has to be let in again.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        output = _attend(*inputs, *layout, scale=scale, left=window_size_left, right=window_size_right)
        return torch.autograd.grad(output, inputs, grad)


def _efficient_attention(query, key, value, bias, compute_log_sumexp, *, scale):
    assert compute_log_sumexp
    if bias is not None:
        assert bias.shape == (*query.shape[:3], key.shape[2])
        assert all(stride % 16 == 0 for stride in bias.stride()[:3])
    output, log_sum_exp = Backend().attend_with_lse(query, key, value, bias, scale)
    return output, F.pad(log_sum_exp, (0, -query.shape[2] % 32)), torch.empty(0), torch.empty(0)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", _flash_forward, "CPU")
_library.impl("_flash_attention_backward", _flash_backward, "CPU")
_library.impl("_scaled_dot_product_efficient_attention", _efficient_attention, "CPU")


class FlashOnCpu(FlashBackend):
    """The flash backend on the kernels above, and on a delta rule that takes sequences end to end."""

    def __init__(self, compiles=False):
        super().__init__(compiles)
        self.packs_sequences = True

    def delta_rule(self, module, decoding):
        plain_rule = Backend.delta_rule(self, module, decoding)

        def packed_rule(query, key, value, *, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
            assert len(query) == 1
            assert len(initial_state) == len(cu_seqlens) - 1
            assert cu_seqlens.equal(cu_seqlens_cpu)
            outputs = []
            final_states = []
            for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
                output, final_state = plain_rule(
                    query[:, start:end],
                    key[:, start:end],
                    value[:, start:end],
                    g=g[:, start:end],
                    beta=beta[:, start:end],
                    initial_state=initial_state[index, None],
                    **options,
                )
                outputs.append(output)
                final_states.append(final_state)
            return torch.cat(outputs, dim=1), torch.cat(final_states)

        return plain_rule if decoding else packed_rule
