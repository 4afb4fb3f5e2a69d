"""The stages that every method ends with: the loss's extra terms, and the update."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from orarl import plugins
from orarl.algorithm.controllers import adapt_to_kl
from orarl.algorithm.losses import gated_entropy_coef, token_kl
from orarl.batch import Metrics, sampled_tokens, take, with_meta
from orarl.errors import InputError, RunError
from orarl.trainer.stage import REFERENCE, Context, Stage

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)


class KlLoss(Stage):
    """Sets the KL term's coefficient, and steers it toward a target."""

    models, starts_from = (REFERENCE,), ("reference.kl_",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.coef = self.config.reference.kl_loss_coef

    def enabled(self) -> bool:
        return self.coef > 0

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return with_meta(self.context.with_reference(data), kl_coef=self.coef), {"actor/kl_coef": self.coef}

    def after_update(self, metrics: Metrics) -> Metrics:
        aim = self.config.reference
        self.coef = adapt_to_kl(self.coef, metrics["actor/kl"], aim.kl_target, aim.kl_horizon, aim.kl_ctl_step_size)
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
            coef = 0.0  # only a user's own stage can put such ids in
        return with_meta(data, entropy_coef=coef), {"actor/entropy_coef": coef}


class Update(Stage):
    """Gives the objective the columns that it needs, and takes the step's optimiser steps."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.objective, self.skipped_in_a_row = context.objective, 0
        self.models = [REFERENCE] if "ref_log_probs" in self.objective.columns else []
        stages = [*self.config.algorithm.collect, *self.config.algorithm.stages]
        supplied = {"reward", "advantage"} <= set(stages) or any(map(plugins.is_reference, stages))
        if "advantages" in self.objective.columns and not supplied:
            raise InputError(
                f"algorithm.loss={self.config.algorithm.loss} needs the stages reward and advantage. Add them."
            )

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        actor = self.config.actor
        lr = (actor.lr or 0) * self.context.lr_scale
        if not actor.on_policy:
            data = self.context.with_log_probs(data)
        if self.models:
            data = self.context.with_reference(data)
        if missing := self.objective.columns - {"entropy", *data.batch.keys()}:
            raise InputError(f"The objective needs the column {missing.pop()!r}, which no stage made. Add that stage.")
        draws = data.non_tensor_batch["draw"]
        parts = [take(data, np.isin(draws, part)) for part in np.array_split(np.unique(draws), actor.mini_batches)]
        parts = [self._useful(with_totals(part)) for part in parts if part.batch["response_mask"].any()]
        results = [self._update(part, lr) for _ in range(actor.passes) for part in parts]
        names = {name for result in results for name in result}
        metrics = {name: float(np.mean([result[name] for result in results if name in result])) for name in names}
        skipped = sum(not math.isfinite(result["actor/grad_norm"]) for result in results)
        return data, metrics | {
            "actor/lr": lr,
            "actor/updates": len(results) - skipped,
            "actor/skipped_updates": skipped,
            "actor/rows": len(data),
            "actor/tokens": int(data.batch["response_mask"].sum()),
        }

    def _useful(self, data: DataProto) -> DataProto:
        """Leave out the rows whose advantage is 0, where they have no other say in the objective."""
        if not self.objective.skips_zero_advantage or "advantages" not in data.batch:
            return data
        useful = (data.batch["advantages"] * data.batch["response_mask"] != 0).any(1)
        sampled = sampled_tokens(data).any(1)
        if not (useful & sampled).any():  # one stays, to measure the engine's gap
            useful[sampled.int().argmax()] = True
        fewer = with_totals(take(data, useful.numpy()))
        totals = {unit: f"total_{unit}" for unit in ("tokens", "rows", "groups")}
        return with_meta(
            fewer, computed_share={unit: fewer.meta_info[t] / data.meta_info[t] for unit, t in totals.items()}
        )

    def _update(self, data: DataProto, lr: float) -> Metrics:
        metrics = self.context.workers.update(data, lr)
        self.skipped_in_a_row = 0 if math.isfinite(metrics["actor/grad_norm"]) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= self.config.actor.max_skipped_updates:
            raise RunError(
                f"Step {self.context.step}: {self.skipped_in_a_row} gradients in a row were not finite, and were not "
                "applied. Check the loss and the rewards' scale, lower actor.lr, or try model.dtype=float32."
            )
        if self.skipped_in_a_row:
            logger.warning("Step %d: the gradient is not finite, so this update is skipped.", self.context.step)
        return metrics

    def after_update(self, metrics: Metrics) -> Metrics:
        reference = self.config.reference
        since = self.context.step - reference.ema_warmup_steps
        if not reference.ema or since < 0 or since % reference.ema_interval:
            return {}
        shares = self.context.workers.broadcast(f"{REFERENCE}.follow", reference.ema_decay)
        return {"reference/ema_matched_share": shares[0]}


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
