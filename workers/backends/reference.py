"""`model.backend=reference`: plain torch and plain autograd. The others extend it, and are tested against it."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from orarl.models import Family
from orarl.workers.model import attention, head
from orarl.workers.model.decoders import Capture
from orarl.workers.model.head import Distribution, Entropy, Head, Scores
from orarl.workers.model.packing import Pack
from orarl.workers.model.recurrent import DeltaRule

# Given the number of rows in a decode step, it returns the context in which to run that step.
StepContext = Callable[[int], AbstractContextManager[None]]


class Backend:
    """The operations that the model code leaves to a device, in their plainest form.

    Queries are [1, heads, T, D], keys and values are [1, kv heads, S, D], and attention returns [1, T, heads, D].
    """

    name = "reference"
    # Whether the responses to a prompt share their common openings, and short ones share an attention call.
    bundles_responses = True
    # Whether its delta rule takes sequences that lie end to end, as flash-linear-attention's does.
    packs_sequences = False
    # The decode steps between two looks of the host at the new tokens.
    check_every = 1
    # A decode step reads a multiple of this many slots of the KV cache, so that its shapes seldom change.
    decode_width_multiple = 1
    # The size of a micro-batch past which a larger one is no faster.
    preferred_micro_batch_tokens = 2048
    # The backward passes of an update whose gradients may add up in bfloat16. Later ones add up in float32.
    rounded_backward_passes = 0
    # Whether attention repeats the keys and values for each query head. The memory estimate reads this.
    copies_keys_per_head = False

    def __str__(self) -> str:
        return self.name

    # Setting up a model

    def prepare(self, model: nn.Module) -> None:
        """Replace the model's layers by this backend's, in place."""

    def prepare_blocks(self, layers: Sequence[Any], config: Any, family: Family) -> None:
        """Replace the forward functions of the decoder layers. Only a model that shares prefixes gets this call."""

    def has_lean_blocks(self, config: Any, family: Family) -> bool:
        """Return whether those layers save less for the backward pass than stock ones, unless they are quantised."""
        return False

    def prepare_unsharded(self, model: Any) -> None:
        """Make the changes that work only where one process holds all the weights."""

    def prepare_decoding(self, *modules: nn.Module) -> StepContext:
        """Prepare for a run of decode steps through `modules`, during which their weights do not change."""
        return lambda rows: nullcontext()

    def graph_capture(self) -> Capture | None:
        """Return what captures the decode steps of one rollout, or None if this device has no graphs."""
        return None

    # Mixing tokens

    def attend_pack(
        self, pack: Pack, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Compute one layer's attention over a prefix tree, and record the layer's keys and values in the pack."""
        return attention.attend_pack(pack, layer, query, key, value, scale, window)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **masking: Any) -> Tensor:
        """Compute attention, with SDPA's `attn_mask` or `is_causal`."""
        is_grouped = query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=is_grouped, **masking)
        return output.transpose(1, 2)

    def attend_causally(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
        """Compute causal attention for queries that are the last of the keys' tokens.

        Returns None if this backend cannot do so without being given a mask.
        """
        if query.shape[2] != key.shape[2]:
            return None
        return self.attend(query, key, value, scale, is_causal=True)

    def attend_with_lse(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:  # [B, heads, T, D], and [B, heads, T] in float32
        """Compute attention for a decode step, and the log-sum-exp of each query's scores.

        Here queries and keys have a batch axis and equally many heads, and `mask` is added to the scores.
        """
        scores = query.float() @ key.float().mT * scale
        if mask is not None:
            scores += mask
        return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)

    def delta_rule(self, module: nn.Module, decoding: bool) -> DeltaRule:
        """Return the kernel of a linear-attention layer."""
        modeling = inspect.getmodule(type(module))
        name = "torch_recurrent_gated_delta_rule" if decoding else "torch_chunk_gated_delta_rule"
        # transformers may have wrapped the function, to call a fused kernel in its place.
        return inspect.unwrap(getattr(modeling, name))

    # The LM head

    def head_rows(self, rows: int, vocabulary: int) -> int:
        """Return how many of `rows` scored tokens have their logits in memory at once."""
        return head.chunk_rows(vocabulary)

    def score_tokens(
        self, lm_head: Head, hidden: Tensor, targets: Tensor, distribution: Distribution, entropy: Entropy
    ) -> Scores:
        """Score the target tokens [N] from the hidden states [N, H] that predict them."""
        return head.score_tokens(lm_head, hidden, targets, lm_head.layer.out_features, distribution, entropy)
