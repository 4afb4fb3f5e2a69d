"""The settings under `actor.` and `workers.`."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from orarl.options import Feature, option


@dataclass(frozen=True)
class ActorConfig:
    """The optimiser, and how an update is cut into mini-batches and micro-batches."""

    lr: float | None = option(
        None, "The learning rate of AdamW. Unset, it follows the model's size, LoRA and the method.", ge=0
    )
    lr_schedule: str = option(
        "constant", "The shape of the learning rate after warm-up.", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, "The number of steps of linear warm-up.", ge=0)
    warmup_ratio: float = option(
        0.0, "The warm-up as a share of the run, or of schedule_steps. It is rounded up.", ge=0, le=1
    )
    min_lr_ratio: float = option(
        0.0, "The rate at which a decay ends, relative to lr.", ge=0, le=1, needs=Feature.LR_DECAY
    )
    schedule_steps: int | None = option(
        None, "The number of steps that the decay takes. Unset, it is the run's length.", ge=1, needs=Feature.LR_DECAY
    )
    betas: list[float] = option([0.9, 0.999], "The betas of AdamW.")
    weight_decay: float = option(0.0, "The weight decay of AdamW.", ge=0)
    max_grad_norm: float = option(1.0, "The gradient is clipped to this norm. With inf, it is not.", gt=0, le=inf)
    mini_batches: int = option(1, "The number of optimiser steps in each pass over a batch.", ge=1)
    passes: int = option(1, "The number of passes over each batch, which PPO calls epochs.", ge=1)
    importance_cap: float | None = option(
        None,
        "Tokens are weighted by actor / engine probability, up to this cap. 0 is off. Unset, it is 2 where the two can "
        "differ: with vLLM, in bfloat16, or with rollout.max_staleness.",
        ge=0,
    )
    importance_bounds: list[float] = option(
        [], "These replace the cap: a token whose weight is outside them, as in [0.5,5], carries no gradient."
    )
    micro_batch_tokens: int | None = option(
        None,
        "The tokens in each micro-batch of gradient accumulation. A longer row runs alone. Unset, it is planned.",
        ge=1,
        free=True,
    )
    keep_prefill_tokens: int | None = option(
        None, "The prompt tokens whose prefill the update reuses. Unset, it is planned.", ge=0, free=True
    )
    gradient_checkpointing: bool | None = option(
        None, "Recompute each layer in the backward pass. Unset, it is planned.", free=True
    )
    share_prefix: bool = option(True, "Compute a group's prompt once. With false, rows are padded.", free=True)
    max_skipped_updates: int = option(
        10, "The run ends after this many non-finite gradients in a row.", ge=1, free=True
    )

    @property
    def on_policy(self) -> bool:
        """Whether a batch makes one optimiser step, so that its old log-probs are the new ones."""
        return self.mini_batches * self.passes == 1

    def problems(self) -> Iterator[str]:
        """Yield a message for each value, or pair of values, that cannot be used."""
        if self.warmup_steps and self.warmup_ratio:
            yield "actor.warmup_steps and actor.warmup_ratio both set the warm-up. Unset one."
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            yield f"actor.betas={self.betas} must be two numbers from 0 to below 1, such as [0.9,0.999]."
        bounds = self.importance_bounds
        if bounds and not (len(bounds) == 2 and 0 <= bounds[0] < 1 < bounds[1]):
            yield f"actor.importance_bounds={bounds} must be a number below 1 and one above it, such as [0.5,5]."
        if bounds and self.importance_cap is not None:
            yield "actor.importance_bounds and actor.importance_cap both limit the weights. Unset one."


@dataclass(frozen=True)
class WorkersConfig:
    """Where the model runs: in this process, or on ranks under Ray."""

    name: str = option(
        "auto",
        "This is set by workers=. auto uses every visible GPU: one in this process, and several under Ray.",
        choices=("auto", "local", "ray"),
        free=True,
    )
    world_size: int | None = option(
        None, "The number of ranks. Unset, it is one for each GPU, or for each node if there are none.", ge=1, free=True
    )
    sampler_ranks: int = option(
        0,
        "Under Ray, this many ranks only sample. They work on the next batches during the update, which is off-policy.",
        ge=0,
    )
    address: str | None = option(None, "The Ray cluster to join. Unset, a private one is started.", free=True)
    shard_size: int | None = option(
        None,
        "Under Ray, the ranks that share one copy of the weights. Unset, it is planned.",
        ge=1,
        free=True,
        needs=Feature.RAY,
    )
    cpu_offload: bool | None = option(
        None,
        "Keep the optimiser's state in host memory, and under Ray the weights too. Unset, it is planned.",
        free=True,
    )
    timeout_s: float = option(
        1800.0, "Under Ray, how long a rank waits for the others.", gt=0, free=True, needs=Feature.RAY
    )

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that needs Ray, if the workers are local."""
        if self.name != "local":
            return
        if (self.world_size or 1) > 1 or self.address:
            yield "workers.world_size and workers.address need Ray. Add workers=ray."
        if self.sampler_ranks:
            yield "workers.sampler_ranks needs Ray. Add workers=ray."
