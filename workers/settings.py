"""The settings under `actor.` and `workers.`."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from orarl.options import option


@dataclass(frozen=True)
class ActorConfig:
    """The optimiser, and how an update is cut into passes."""

    lr: float | None = option(None, "AdamW learning rate; unset follows the model's size, LoRA and the method.", ge=0)
    lr_schedule: str = option("constant", "Its shape after warm-up.", choices=("constant", "linear", "cosine"))
    warmup_steps: int = option(0, "Steps of linear warm-up.", ge=0)
    warmup_ratio: float = option(0.0, "The same, as a share of the run or of schedule_steps; rounded up.", ge=0, le=1)
    min_lr_ratio: float = option(
        0.0, "Where a decay ends, relative to lr.", ge=0, le=1, needs="a decaying actor.lr_schedule"
    )
    schedule_steps: int | None = option(
        None, "Steps that the decay takes; unset is the run's length.", ge=1, needs="a decaying actor.lr_schedule"
    )
    betas: list[float] = option([0.9, 0.999], "AdamW betas.")
    weight_decay: float = option(0.0, "AdamW weight decay.", ge=0)
    max_grad_norm: float = option(1.0, "Gradient clip; inf is none.", gt=0, le=inf)
    mini_batches: int = option(1, "Optimiser steps per pass over a batch.", ge=1)
    passes: int = option(1, "Passes over each batch.", ge=1)
    importance_cap: float | None = option(
        None,
        "Weight tokens by actor / engine probability, up to this; 0 is off. Unset is 2 where the two can differ: "
        "with vLLM, in bfloat16, or with workers.sampler_ranks.",
        ge=0,
    )
    importance_bounds: list[float] = option(
        [], "In place of the cap: a token whose weight is outside these, as in [0.5,5], carries no gradient."
    )
    micro_batch_tokens: int | None = option(
        None, "Tokens per forward pass; a longer row runs alone. Unset is planned.", ge=1, free=True
    )
    keep_prefill_tokens: int | None = option(
        None, "Prompt tokens whose sampling pass the update reuses; unset is planned.", ge=0, free=True
    )
    gradient_checkpointing: bool | None = option(
        None, "Recompute each layer in the backward pass; unset is planned.", free=True
    )
    share_prefix: bool = option(True, "Compute a group's prompt once; false is the padded path.", free=True)
    max_skipped_updates: int = option(10, "Non-finite gradients in a row that end the run.", ge=1, free=True)

    def problems(self) -> Iterator[str]:
        if self.warmup_steps and self.warmup_ratio:
            yield "actor.warmup_steps and actor.warmup_ratio both set the warm-up. Unset one."
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            yield f"actor.betas={self.betas} must be two numbers from 0 to below 1, such as [0.9,0.999]."
        if (bounds := self.importance_bounds) and not (len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]):
            yield f"actor.importance_bounds={bounds} must be a number below 1 and one above it, such as [0.5,5]."
        if bounds and self.importance_cap is not None:
            yield "actor.importance_bounds and actor.importance_cap both limit the weights. Unset one."

    @property
    def on_policy(self) -> bool:
        """Whether a batch makes one optimiser step, so that its old log-probs are the new ones."""
        return self.mini_batches * self.passes == 1


@dataclass(frozen=True)
class WorkersConfig:
    """Where the model runs: in this process, or on ranks under Ray."""

    name: str = option("local", "Set by workers=.", choices=("local", "ray"), free=True)
    world_size: int | None = option(None, "Ranks; unset is every GPU, or one per node without any.", ge=1, free=True)
    sampler_ranks: int = option(0, "Ray: so many of the ranks only sample, one step ahead of the update.", ge=0)
    address: str | None = option(None, "The Ray cluster to join; unset starts a private one.", free=True)
    shard_size: int | None = option(
        None,
        "Ray: ranks that share one copy of the weights; unset is a node's, or all if that cannot fit.",
        ge=1,
        free=True,
        needs="workers=ray",
    )
    cpu_offload: bool | None = option(
        None, "Keep the optimiser's state in host memory, and under Ray the weights too; unset is planned.", free=True
    )
    timeout_s: float = option(
        1800.0, "Ray: how long a rank waits for the others.", gt=0, free=True, needs="workers=ray"
    )

    def problems(self) -> Iterator[str]:
        if self.name == "local" and ((self.world_size or 1) > 1 or self.address):
            yield "workers.world_size and workers.address need Ray. Add workers=ray."
        if self.name == "local" and self.sampler_ranks:
            yield "workers.sampler_ranks needs Ray. Add workers=ray."
