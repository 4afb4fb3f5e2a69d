"""The reference policy: the starting model, a moving average of the actor, or the actor with its adapters off."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.workers.actor import Scorer
from orarl.workers.model.lora import adapters_off
from orarl.workers.model.weights import Weights, local

if TYPE_CHECKING:
    from verl import DataProto

_WRAPPERS = re.compile(r"^((_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model|module|model)\.)+")


class Reference:
    def __init__(self, scorer: Scorer, actor: Weights) -> None:
        self.scorer, self.actor = scorer, actor
        self.is_actor = scorer.weights is actor

    def log_probs(self, data: DataProto) -> Tensor:  # [B, R]
        with adapters_off(self.actor.policy) if self.is_actor else nullcontext():
            return self.scorer.log_probs(data).log_probs

    def follow(self, decay: float) -> float:
        """Move toward the actor; return the share of weights that were matched."""
        share = blend(self.scorer.weights.trainable, self.actor.masters, decay)
        self.scorer.weights.publish()
        return share


@torch.no_grad()
def blend(average: Mapping[str, Tensor], current: Mapping[str, Tensor], decay: float) -> float:
    """average = decay * average + (1 - decay) * current, matched by name and shape, with or without wrappers."""
    bare = {_WRAPPERS.sub("", name): tensor for name, tensor in current.items()}
    matched = 0
    for name, tensor in average.items():
        for source in (current.get(name), bare.get(_WRAPPERS.sub("", name))):
            if source is not None and source.shape == tensor.shape:
                local(tensor).lerp_(local(source), 1 - decay)
                matched += 1
                break
    return matched / max(1, len(average))
