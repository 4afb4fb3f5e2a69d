"""A frozen model that scores rows, such as the reference. Stages ask for one by its name."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.models.settings import ModelConfig
from orarl.workers.scorer import Scorer
from orarl.workers.weights import Weights
from orarl.workers.weights.local import local
from orarl.workers.weights.lora import adapters_off

if TYPE_CHECKING:
    from verl import DataProto


@dataclass(frozen=True)
class FrozenSource:
    """Where a frozen model comes from. Without a folder it is the actor with its adapters off."""

    folder: str | None
    settings: ModelConfig
    follows: bool = False  # whether it moves toward the actor, and so belongs in a checkpoint


class FrozenModel:
    """Gives log-probs without gradient. It has weights of its own, or is the actor with its adapters off."""

    def __init__(self, scorer: Scorer, actor: Weights) -> None:
        self.scorer, self.actor = scorer, actor
        self.is_actor = scorer.weights is actor

    def log_probs(self, data: DataProto) -> Tensor:  # [B, R]
        with adapters_off(self.actor.policy) if self.is_actor else nullcontext():
            return self.scorer.log_probs(data).log_probs

    @torch.no_grad()
    def follow(self, decay: float) -> float:
        """Become decay * itself + (1 - decay) * the actor. Return the share of its weights that the actor has too."""
        own = self.scorer.weights.trainable
        matched = own.keys() & self.actor.masters.keys()
        with self.scorer.weights.changing():
            for name in matched:
                local(own[name]).lerp_(local(self.actor.masters[name]), 1 - decay)
        return len(matched) / max(1, len(own))
