"""`model.backend=cuda`: torch's fused attention kernels, and few waits for the host."""

from typing import Any

from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from orarl.workers.backends.reference import Backend


class CudaBackend(Backend):
    name = "cuda"
    bundles_responses = False  # a fused kernel needs no mask to continue a prompt
    check_every = 8

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        # Of the fused kernels only flash takes grouped heads.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        return super().attend(query, key, value, scale, **masking)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        if query.shape[2] == key.shape[2]:
            return super().attend_causally(query, key, value, scale)
        return self.attend(query, key, value, scale, attn_mask=causal_lower_right(query.shape[2], key.shape[2]))
