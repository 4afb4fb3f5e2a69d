"""Stages that weight rows: MaxEnt with its controllers, the listwise target, xDr and SEED."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from orarl.algorithm.advantages import Strategy
from orarl.algorithm.controllers import MaxEntController
from orarl.algorithm.maxent import apply_maxent_weights, compute_listwise_targets
from orarl.algorithm.reweighting import apply_seed_weights, apply_xdr_weights
from orarl.batch import Metrics, with_rows
from orarl.tasks import task_of
from orarl.trainer.stage import REFERENCE, Context, Stage
from orarl.trainer.stages.advantage import route, with_oracle

if TYPE_CHECKING:
    from verl import DataProto


class MaxEnt(Stage):
    """Moves a group's advantage toward its better rows, with a tau and a beta that controllers may steer."""

    is_controller, starts_from = True, ("maxent.",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.controller = MaxEntController(self.config.maxent)
        self.models = [REFERENCE] if self.config.maxent.needs_reference else []

    def enabled(self) -> bool:
        return self.config.maxent.active

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        maxent = self.config.maxent
        return self.weigh(
            self.context.with_reference(data) if maxent.needs_reference else data,
            tau=self.controller.tau,
            beta=self.controller.beta,
            q_temperature=maxent.q_temperature,
            q_epsilon=maxent.q_epsilon,
            length_normalize_ref=maxent.length_normalize_ref,
            token_reweight=maxent.token_reweight,
        )

    def weigh(self, data: DataProto, **settings: Any) -> tuple[DataProto, Metrics]:
        weigh: Strategy = partial(apply_maxent_weights, **settings)
        algorithm = self.config.algorithm
        if algorithm.estimator == "orarl" and algorithm.oracle:  # a group without an oracle is plain GRPO's
            return route(
                data, with_oracle(data), weigh, lambda rest: (with_rows(rest, maxent_factor=[1] * len(rest)), {})
            )
        return weigh(data)

    def after_update(self, metrics: Metrics) -> Metrics:
        entropy = metrics["maxent/weight_entropy_norm"] if metrics.get("maxent/active_group_frac") else None
        return self.controller.update(entropy, metrics.get("actor/kl"), self.context.lr_scale)

    def state_dict(self) -> dict[str, Any]:
        return self.controller.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.controller.load_state_dict(state)


class Listwise(MaxEnt):
    """The same weights, as the target of the listwise loss."""

    def weigh(self, data: DataProto, **settings: Any) -> tuple[DataProto, Metrics]:
        skip = self.config.algorithm.skip_zero_variance_groups
        return compute_listwise_targets(data, skip_zero_variance_groups=skip, **settings)


class Xdr(Stage):
    """Weights rows by a softmax of their advantages."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return apply_xdr_weights(
            data, max_new_tokens=self.context.source.longest_reply, tau=self.config.algorithm.xdr_tau
        )


class Seed(Stage):
    """Shrinks the advantages of a group whose answers disagree."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        rows = zip(data.non_tensor_batch["example"], data.non_tensor_batch["response_text"], strict=True)
        answers = [task_of(example.record).parse(example.record.final(text)) for example, text in rows]
        return apply_seed_weights(data, answers=answers, alpha=self.config.algorithm.seed_alpha)
