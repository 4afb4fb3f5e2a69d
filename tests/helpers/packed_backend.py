"""A backend whose delta rule takes sequences end to end, as flash-linear-attention's does.

Its Triton kernels have no values on a simulated card, so this tests our layout for them.
"""

from itertools import pairwise

import torch

from orarl.workers.backends import Backend


class PackedBackend(Backend):
    bundles_responses = False
    packs_sequences = True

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
