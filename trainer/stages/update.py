"""The stages that every method ends with: the coefficients of the loss's extra terms, and the update."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from orarl.algorithm.controllers import adapt_to_kl
from orarl.algorithm.episode_rows import add_further_rows
from orarl.algorithm.losses import gated_entropy_coef, token_kl
from orarl.batch import Metrics, sampled_tokens, take, with_meta
from orarl.errors import InputError, RunError
from orarl.trainer.stage import REFERENCE, Context, Stage

if TYPE_CHECKING:
    from collections.abc import Sequence

    from verl import DataProto

logger = logging.getLogger(__name__)


class EpisodeRows(Stage):
    """Adds a row for each further context of an agent's episodes."""

    def enabled(self) -> bool:
        return bool(self.config.env.agent)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return add_further_rows(data), {}


class KlLoss(Stage):
    """Sets the KL term's coefficient, and steers it toward a target."""

    models = (REFERENCE,)
    reset_by = ("reference.kl_",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.coef = self.config.reference.kl_loss_coef

    def enabled(self) -> bool:
        return self.coef > 0

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        data = self.context.with_reference(data)
        return with_meta(data, kl_coef=self.coef), {"actor/kl_coef": self.coef}

    def after_update(self, metrics: Metrics) -> Metrics:
        reference = self.config.reference
        kl = metrics["actor/kl"]
        self.coef = adapt_to_kl(self.coef, kl, reference.kl_target, reference.kl_horizon, reference.kl_ctl_step_size)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coef = float(state["coef"])


class EntropyBonus(Stage):
    """Sets the bonus's coefficient for the whole batch, so that micro-batches and ranks agree on it."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.models = [REFERENCE] if self.config.entropy.kl_gate else []

    def enabled(self) -> bool:
        return self.config.entropy.loss_coef > 0

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        settings = self.config.entropy
        coef = settings.loss_coef
        if settings.kl_gate:
            data = self.context.with_reference(self.context.with_log_probs(data))
            kl = token_kl(data.batch["old_log_probs"], data.batch["ref_log_probs"])[sampled_tokens(data)]
            coef = gated_entropy_coef(
                coef,
                kl.sum().item() / max(1, len(kl)),
                target=settings.kl_gate_target,
                gain=settings.kl_gate_gain,
                trust=settings.trust_zone,
            )
        if (data.batch["responses"] >= len(self.context.files.tokenizer)).any():
            coef = 0.0  # only a user's stage can put such ids in
        return with_meta(data, entropy_coef=coef), {"actor/entropy_coef": coef}


class Update(Stage):
    """Gives the objective the columns that it needs, and takes the step's optimiser steps."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.objective = context.objective
        self.needs_reference = "ref_log_probs" in self.objective.columns
        self.models = [REFERENCE] if self.needs_reference else []
        self.skipped_in_a_row = 0

    def connect(self, earlier: Sequence[Stage], later: Sequence[Stage]) -> None:
        has_rewards = any(stage.scores_rows for stage in earlier)
        has_advantages = has_rewards and any(stage.computes_advantages for stage in earlier)
        has_users_stage = any(stage.is_from_user for stage in earlier)  # which may add any column
        if "advantages" in self.objective.columns and not (has_advantages or has_users_stage):
            loss = self.config.algorithm.loss
            raise InputError(f"algorithm.loss={loss} needs the stages reward and advantage. Add them.")

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        actor = self.config.actor
        if not actor.on_policy:
            data = self.context.with_log_probs(data)
        if self.needs_reference:
            data = self.context.with_reference(data)
        missing = self.objective.columns - {"entropy", *data.batch.keys()}
        if missing:
            raise InputError(f"The objective needs the column {missing.pop()!r}. Add the stage that makes it.")

        lr = (actor.lr or 0) * self.context.current.lr_scale
        mini_batches = self._split_into_mini_batches(data)
        results = []
        for _ in range(actor.passes):
            for mini_batch in mini_batches:
                results.append(self._optimizer_step(mini_batch, lr))

        metrics: Metrics = {}
        for name in set().union(*results):
            metrics[name] = float(np.mean([result[name] for result in results if name in result]))
        skipped = sum(not math.isfinite(result["actor/grad_norm"]) for result in results)
        return data, metrics | {
            "actor/lr": lr,
            "actor/updates": len(results) - skipped,
            "actor/skipped_updates": skipped,
            "actor/rows": len(data),
            "actor/tokens": int(data.batch["response_mask"].sum()),
        }

    def _split_into_mini_batches(self, data: DataProto) -> list[DataProto]:
        """Split by group. A mini-batch without a token that carries loss is left out."""
        draws = data.non_tensor_batch["draw"]
        mini_batches = []
        for part in np.array_split(np.unique(draws), self.config.actor.mini_batches):
            mini_batch = take(data, np.isin(draws, part))
            if mini_batch.batch["response_mask"].any():
                mini_batches.append(self._without_zero_advantages(with_totals(mini_batch)))
        return mini_batches

    def _without_zero_advantages(self, data: DataProto) -> DataProto:
        """Leave out the rows whose advantage is 0, where they have no other part in the objective."""
        if not self.objective.skips_zero_advantage or "advantages" not in data.batch:
            return data
        keep = (data.batch["advantages"] * data.batch["response_mask"] != 0).any(1)
        is_sampled = sampled_tokens(data).any(1)
        if not (keep & is_sampled).any():  # one sample stays, to measure the gap between the engine and the actor
            keep[is_sampled.int().argmax()] = True
        kept = with_totals(take(data, keep.numpy()))
        computed_share = {
            unit: kept.meta_info[f"total_{unit}"] / data.meta_info[f"total_{unit}"]
            for unit in ("tokens", "rows", "groups")
        }
        return with_meta(kept, computed_share=computed_share)

    def _optimizer_step(self, data: DataProto, lr: float) -> Metrics:
        metrics = self.context.workers.update(data, lr)
        if math.isfinite(metrics["actor/grad_norm"]):
            self.skipped_in_a_row = 0
            return metrics
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.config.actor.max_skipped_updates:
            raise RunError(
                f"Step {self.context.step}: {self.skipped_in_a_row} gradients in a row were not finite, and were not "
                "applied. Check the loss and the rewards' scale, lower actor.lr, or try model.dtype=float32."
            )
        logger.warning("Step %d: the gradient is not finite, so this update is skipped.", self.context.step)
        return metrics

    def after_update(self, metrics: Metrics) -> Metrics:
        reference = self.config.reference
        steps_since_warmup = self.context.step - reference.ema_warmup_steps
        if not reference.ema or steps_since_warmup < 0 or steps_since_warmup % reference.ema_interval:
            return {}
        return {"reference/ema_matched_share": self.context.workers.ema_update(REFERENCE, reference.ema_decay)}


def with_totals(data: DataProto) -> DataProto:
    """Note the counts that losses divide by, before the batch is split over ranks and micro-batches."""
    return with_meta(
        data,
        total_tokens=int(data.batch["response_mask"].sum()),
        total_policy_tokens=int(sampled_tokens(data).sum()),
        total_teacher_tokens=int(data.batch["teacher_mask"].sum()) if "teacher_mask" in data.batch else 0,
        total_rows=len(data),
        total_groups=len(set(data.non_tensor_batch["uid"])),
    )
