"""Make a `Policy` of a transformers model: the path that it can take, its backend's layers, and checkpointing."""

from __future__ import annotations

import logging
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orarl.models import Family
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Policy, SharedPrefixPolicy

if TYPE_CHECKING:
    from orarl.workers.backends import Backend

logger = logging.getLogger(__name__)


def make_policy(
    model: Any, family: Family, backend: Backend, *, share_prefix: bool = True, checkpointing: bool = False
) -> Policy:
    model.eval()  # for good: with dropout, two passes over the same weights would disagree
    backend.prepare(model)
    if share_prefix and not family.can_share_prefix(model.config):
        logger.warning("%s cannot share a prompt between rows, so each row computes its own.", model.config.model_type)
        share_prefix = False
    if share_prefix:
        backend.prepare_blocks(decoder_layers(model), model.config.get_text_config(), family)
    if checkpointing:  # ours, because transformers' own needs training mode
        for layer in decoder_layers(model):
            layer.forward = partial(_checkpointed, layer.forward)
    return SharedPrefixPolicy(model, backend, family) if share_prefix else PaddedPolicy(model, backend)


def decoder_layers(model: Any) -> list[nn.Module]:
    """The language model's blocks: the units of checkpointing and of sharding."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return list(next(lists, []))


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant kind would give right log-probs and wrong gradients: keys and values leave the layer sideways.
    recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    shared = kwargs.pop("shared_kv_states", None)
    if shared is None:
        return recomputed(forward, *args, **kwargs)

    # Gemma 4's layers pass keys and values to later layers in this mapping. A checkpoint that held the mapping itself
    # would hold its own results, and a graph that gets no backward pass would never be freed.
    earlier = copy(shared)

    def forward_on_copy(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        states = copy(earlier)
        return forward(*args, shared_kv_states=states, **kwargs), states

    output, states = recomputed(forward_on_copy, *args, **kwargs)
    shared.update(states)
    return output
