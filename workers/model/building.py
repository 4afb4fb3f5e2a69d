"""Wrap a transformers model as a `Policy`: choose its path, install its backend's layers, and add checkpointing."""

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
    """Return a policy on `model`, which is changed in place. One that cannot share prefixes gets the padded path."""
    model.eval()  # also for training: with dropout, two forward passes on the same weights would disagree
    backend.prepare(model)
    if share_prefix and not family.can_share_prefix(model.config):
        logger.warning("%s cannot share a prompt between rows, so each row computes its own.", model.config.model_type)
        share_prefix = False
    if share_prefix:
        backend.prepare_blocks(decoder_layers(model), model.config.get_text_config(), family)
    if checkpointing:  # transformers' own gradient checkpointing works only in training mode
        for layer in decoder_layers(model):
            layer.forward = partial(_forward_with_checkpoint, layer.forward)

    if share_prefix:
        return SharedPrefixPolicy(model, backend, family)
    return PaddedPolicy(model, backend)


def decoder_layers(model: Any) -> list[nn.Module]:
    """Return the language model's layers, which are the units of gradient checkpointing and of sharding."""
    n_layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == n_layers:
            return list(module)
    return []


def _forward_with_checkpoint(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # A reentrant checkpoint would give right log-probs and wrong gradients. It follows only what a layer returns, and a
    # prefill's keys and values leave the layer through the pack.
    run_checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    shared_kv_states = kwargs.pop("shared_kv_states", None)
    if shared_kv_states is None:
        return run_checkpointed(forward, *args, **kwargs)

    # Gemma 4's layers pass keys and values to later layers in this mapping. A checkpoint that held the mapping itself
    # would hold its own results, and a graph that gets no backward pass would never be freed.
    states_before = copy(shared_kv_states)

    def forward_on_copy(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        states = copy(states_before)
        return forward(*args, shared_kv_states=states, **kwargs), states

    output, states_after = run_checkpointed(forward_on_copy, *args, **kwargs)
    shared_kv_states.update(states_after)
    return output
