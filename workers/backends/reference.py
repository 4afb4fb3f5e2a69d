"""`model.backend=reference`: plain torch and plain autograd. The others are tested against it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


class Backend:
    """Queries are [1, heads, T, D], keys and values [1, kv heads, S, D], and attention returns [1, T, heads, D]."""

    name = "reference"
    bundles_responses = True  # whether short responses to one prompt share an attention call, under a mask
    check_every = 1  # the tokens that are decoded before the host looks at them

    def prepare(self, model: nn.Module) -> None:
        """Put in this backend's own layers."""

    def prepare_llama_blocks(self, layers: Sequence[Any], config: Any) -> None:
        """The same for the blocks of a model that has Llama's, and shares prompts."""

    def prepare_unsharded(self, model: Any) -> None:
        """What works only where one process holds all the weights."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        grouped = query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped, **masking)
        return output.transpose(1, 2)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """The queries are the last of the keys' tokens. None if this backend needs to be given a mask for that."""
        return self.attend(query, key, value, scale, is_causal=True) if query.shape[2] == key.shape[2] else None

    def decoding(self, *modules: nn.Module) -> Callable[[int], AbstractContextManager[None]]:
        """For one run of decode passes through these modules: given a pass's rows, the context to make it in."""
        return lambda rows: nullcontext()
