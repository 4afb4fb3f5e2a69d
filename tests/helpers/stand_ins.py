"""Plain versions of CUDA's kernels, with their calling conventions. They test our layouts, and not the kernels."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from orarl.workers.backends import Backend, FlashBackend


def _flash(query, key, value, of_queries, of_keys, longest_query, longest_key, scale, left, right):
    assert of_queries.dtype == of_keys.dtype == torch.int32 and right == 0
    assert (longest_query, longest_key) == (of_queries.diff().max(), of_keys.diff().max())
    outputs = []
    for own, seen in zip(pairwise(of_queries.tolist()), pairwise(of_keys.tolist()), strict=True):
        q, k, v = (x[slice(*part)].transpose(0, 1) for x, part in ((query, own), (key, seen), (value, seen)))
        distance = torch.arange(-q.shape[1], 0)[:, None] - torch.arange(-k.shape[1], 0)
        mask = (distance >= 0) & (distance <= (left if left >= 0 else k.shape[1]))
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def _forward(*given, scale, window_size_left, window_size_right):
    output = _flash(*given[:7], scale, window_size_left, window_size_right)
    return output, torch.zeros(output.shape[1], len(output)), *(torch.empty(0) for _ in range(3))


def _backward(grad, query, key, value, _, __, *bounds, scale, window_size_left, window_size_right):
    # Kernels run below autograd, so it has to be let in again.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        output = _flash(*inputs, *bounds[:4], scale, window_size_left, window_size_right)
        return torch.autograd.grad(output, inputs, grad)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", _forward, "CPU")
_library.impl("_flash_attention_backward", _backward, "CPU")


class FlashOnCpu(FlashBackend):
    def __init__(self, compiles=False):
        super().__init__(compiles)
        self.packs_sequences = True

    def delta_rule(self, module, decoding):
        plain = Backend.delta_rule(self, module, decoding)

        def packed(*inputs, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
            assert len(g) == 1 and len(initial_state) == len(cu_seqlens) - 1 and cu_seqlens.equal(cu_seqlens_cpu)
            parts = zip(*(x.split(cu_seqlens.diff().tolist(), 1) for x in (*inputs, g, beta)), strict=True)
            done = [plain(*own, initial_state=initial_state[n, None], **options) for n, own in enumerate(parts)]
            return torch.cat([output for output, _ in done], 1), torch.cat([memory for _, memory in done])

        return plain if decoding else packed
