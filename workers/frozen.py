"""Models that score rows without being trained, such as the reference and the teacher."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.models.settings import ModelConfig
from orarl.workers.scorer import Scorer
from orarl.workers.weights import Weights
from orarl.workers.weights.local import local_shard
from orarl.workers.weights.lora import adapters_off

if TYPE_CHECKING:
    from verl import DataProto


@dataclass(frozen=True)
class FrozenSource:
    """Where a frozen model comes from."""

    folder: str | None  # None is the actor itself, with its LoRA adapters off
    settings: ModelConfig
    follows: bool = False  # whether `ema_update` moves it, so that checkpoints must hold it


class FrozenModel:
    """A model that gives log-probs without gradient. It has separate weights, or is the actor without its adapters."""

    def __init__(self, scorer: Scorer, actor_weights: Weights) -> None:
        self.scorer = scorer
        self.actor_weights = actor_weights

    def log_probs(self, data: DataProto) -> Tensor:  # [B, R]
        """Return the log-probs of the responses."""
        if self.scorer.weights is not self.actor_weights:
            return self.scorer.log_probs(data).log_probs
        with adapters_off(self.actor_weights.policy):
            return self.scorer.log_probs(data).log_probs

    @torch.no_grad()
    def ema_update(self, decay: float) -> float:
        """Set each weight to `decay * itself + (1 - decay) * actor`, and return the share that the actor has too."""
        movable = self.scorer.weights.trainable
        matched = movable.keys() & self.actor_weights.masters.keys()
        with self.scorer.weights.changing():
            for name in matched:
                local_shard(movable[name]).lerp_(local_shard(self.actor_weights.masters[name]), 1 - decay)
        return len(matched) / max(1, len(movable))
