"""`model.backend=reference`: plain torch and plain autograd. The others are tested against it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from orarl.models import Family
from orarl.workers.model import attention, head
from orarl.workers.model.head import Distribution, Entropy, Head, Scores


class Backend:
    """Queries are [1, heads, T, D], keys and values [1, kv heads, S, D], and attention returns [1, T, heads, D]."""

    name = "reference"
    bundles_responses = True  # whether responses to one prompt share their openings, and short ones an attention call
    packs_sequences = False  # whether its delta rule takes sequences end to end, as flash-linear-attention's does
    check_every = 1  # the tokens that are decoded before the host looks at them
    lane_rows = 8  # the rows that decode against one copy of their prompt. Each is scored against all their tokens
    pass_tokens = 2048  # a longer pass is no faster
    copies_keys_per_head = False  # for the memory plan
    attend_pack = staticmethod(attention.attend_pack)

    def __str__(self) -> str:
        return self.name

    def prepare(self, model: nn.Module) -> None:
        """Put in this backend's own layers."""

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        """The same for the blocks of a model that shares prompts."""

    def has_lean_blocks(self, config: Any, family: Family) -> bool:
        """Whether those keep less for the backward pass than the stock ones, in float32 and without adapters."""
        return False

    def prepare_unsharded(self, model: Any) -> None:
        """What works only where one process holds all the weights."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        grouped = query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=grouped, **masking)
        return output.transpose(1, 2)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """The queries are the last of the keys' tokens. None if this backend needs to be given a mask for that."""
        return self.attend(query, key, value, scale, is_causal=True) if query.shape[2] == key.shape[2] else None

    def delta_rule(self, module: nn.Module, decoding: bool) -> Callable[..., tuple[Tensor, Tensor]]:
        """The kernel of a linear-attention layer."""
        kind = "recurrent" if decoding else "chunk"
        rule = getattr(inspect.getmodule(type(module)), f"torch_{kind}_gated_delta_rule")
        return inspect.unwrap(rule)  # transformers may have wrapped it, to call a fused kernel in its place

    def head_rows(self, rows: int, vocabulary: int) -> int:
        """Of so many scored tokens, how many have their logits at one time."""
        return head.chunk_rows(vocabulary)

    def score_tokens(
        self, output: Head, hidden: Tensor, targets: Tensor, distribution: Distribution, entropy: Entropy
    ) -> Scores:
        return head.score_tokens(output, hidden, targets, output.layer.out_features, distribution, entropy)

    def decoding(self, *modules: nn.Module) -> Callable[[int], AbstractContextManager[None]]:
        """For one run of decode passes through these modules: given a pass's rows, the context to make it in."""
        return lambda rows: nullcontext()
