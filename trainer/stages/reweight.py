"""Stages that weight rows: MaxEnt with its controllers, the listwise target, xDr and SEED."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from orarl.algorithm.controllers import MaxEntController
from orarl.algorithm.maxent import apply_maxent_weights, compute_listwise_targets
from orarl.algorithm.reweighting import apply_seed_weights, apply_xdr_weights
from orarl.batch import Metrics, with_rows
from orarl.tasks import task_of
from orarl.trainer.stage import REFERENCE, Context, Stage
from orarl.trainer.stages.advantage import apply_to_rows, in_groups_with_oracle

if TYPE_CHECKING:
    from verl import DataProto


class MaxEnt(Stage):
    """Moves a group's advantage toward its better rows, with a tau and a beta that controllers may steer."""

    is_controller = True
    reset_by = ("maxent.",)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.controller = MaxEntController(self.config.maxent)
        self.models = [REFERENCE] if self.config.maxent.needs_reference else []

    def enabled(self) -> bool:
        return self.config.maxent.active

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        maxent = self.config.maxent
        if maxent.needs_reference:
            data = self.context.with_reference(data)
        return self.weigh(
            data,
            tau=self.controller.tau,
            beta=self.controller.beta,
            q_temperature=maxent.q_temperature,
            q_epsilon=maxent.q_epsilon,
            length_normalize_ref=maxent.length_normalize_ref,
            token_reweight=maxent.token_reweight,
        )

    def weigh(self, data: DataProto, **settings: Any) -> tuple[DataProto, Metrics]:
        """Apply the weights. Under OraRL, a group without an oracle is plain GRPO's, and is left as it is."""
        algorithm = self.config.algorithm
        if algorithm.estimator == "orarl" and algorithm.oracle:
            weigh = partial(apply_maxent_weights, **settings)
            return apply_to_rows(data, in_groups_with_oracle(data), weigh, otherwise=_leave_unweighted)
        return apply_maxent_weights(data, **settings)

    def after_update(self, metrics: Metrics) -> Metrics:
        has_active_groups = metrics.get("maxent/active_group_frac")
        entropy = metrics["maxent/weight_entropy_norm"] if has_active_groups else None
        return self.controller.update(entropy, metrics.get("actor/kl"), self.context.current.lr_scale)

    def state_dict(self) -> dict[str, Any]:
        return self.controller.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.controller.load_state_dict(state)


class Listwise(MaxEnt):
    """Computes the same weights, as the target of the listwise loss."""

    def weigh(self, data: DataProto, **settings: Any) -> tuple[DataProto, Metrics]:
        skip = self.config.algorithm.skip_zero_variance_groups
        return compute_listwise_targets(data, skip_zero_variance_groups=skip, **settings)


class Xdr(Stage):
    """Weights rows by a softmax of their advantages."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        max_new_tokens = self.context.loader.longest_response
        return apply_xdr_weights(data, max_new_tokens=max_new_tokens, tau=self.config.algorithm.xdr_tau)


class Seed(Stage):
    """Shrinks the advantages of a group whose answers disagree."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        columns = data.non_tensor_batch
        answers = []
        for example, text in zip(columns["example"], columns["response_text"], strict=True):
            answers.append(task_of(example.record).parse(example.record.final(text)))
        return apply_seed_weights(data, answers=answers, alpha=self.config.algorithm.seed_alpha)


def _leave_unweighted(data: DataProto) -> tuple[DataProto, Metrics]:
    return with_rows(data, maxent_factor=[1] * len(data)), {}
