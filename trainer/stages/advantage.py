"""The advantage estimator, and the stages that choose which rows it sees and which of them are trained on."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from orarl import plugins
from orarl.algorithm import compute_grpo_advantages, compute_orarl_advantages, correct_orarl_advantages
from orarl.algorithm.advantages import Strategy, get_strategy
from orarl.algorithm.oracle_fallback import keep_oracles_of_stalled_groups
from orarl.algorithm.selection import keep_budget, select_orarl_rollouts
from orarl.batch import Metrics, join, oracle_rows, take, with_columns
from orarl.errors import InputError
from orarl.runtime.grouping import group_rows
from orarl.trainer.stage import Context, Stage

if TYPE_CHECKING:
    from verl import DataProto


class OracleFallback(Stage):
    """Keeps a group's oracle only if all its samples fail alike."""

    keeps_responses = True

    def enabled(self) -> bool:
        return self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return keep_oracles_of_stalled_groups(data)


class Advantage(Stage):
    """Turns rewards into advantages, with the estimator that the method names."""

    computes_advantages = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        algorithm = self.config.algorithm
        self.estimate: Strategy
        if algorithm.estimator == "orarl":
            self.estimate = self._estimate_with_oracles
            return
        if plugins.is_import_path(algorithm.estimator):
            estimator = plugins.load(algorithm.estimator, "algorithm.estimator")
            plugins.check_call(estimator, algorithm.estimator_args, "algorithm.estimator_args")
        strategy = bind_settings(get_strategy(algorithm.estimator), algorithm)
        self.estimate = partial(strategy, **algorithm.estimator_args)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return self.estimate(data)

    def _estimate_with_oracles(self, data: DataProto) -> tuple[DataProto, Metrics]:
        """A group without an oracle gets GRPO's advantages. The paper's ablation, with oracles off, only centres."""
        algorithm = self.config.algorithm
        orarl = bind_settings(compute_orarl_advantages, algorithm)
        scale_rewards = algorithm.scale_rewards and algorithm.oracle
        grpo = partial(compute_grpo_advantages, scale_rewards=scale_rewards, epsilon=algorithm.epsilon)
        return apply_to_rows(data, in_groups_with_oracle(data), orarl, otherwise=grpo)


class Selection(Stage):
    """Keeps a group's oracle and the few samples that carry signal. A group that lacks a row keeps all its others."""

    selects_rows = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if self.enabled():
            self.positive_quota, self.negative_quota = self._choose_quotas()

    def enabled(self) -> bool:
        return self.config.algorithm.selection and self.config.algorithm.oracle

    def max_rows_per_group(self, rows: int) -> int:
        return keep_budget(self.config.rollout.n, self.config.algorithm.selection_prune_ratio)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        n = self.config.rollout.n
        complete = in_groups_with_oracle(data, samples=n)
        is_full_batch = complete.all() and len(data) == self.config.data.batch_size * (n + 1)
        select = partial(
            select_orarl_rollouts,
            n_rollouts=n,
            prune_ratio=self.config.algorithm.selection_prune_ratio,
            positive_quota=self.positive_quota,
            negative_quota=self.negative_quota,
            world_size=self.context.workers.world_size if is_full_batch else 1,
        )
        incomplete_groups = len(set(data.non_tensor_batch["uid"][~complete]))
        data, metrics = apply_to_rows(data, complete, select)
        data.meta_info["global_token_num"] = data.batch["attention_mask"].sum(1).tolist()
        return data, metrics | {"orarl/groups_bypassing_selection": incomplete_groups}

    def _choose_quotas(self) -> tuple[int, int]:
        """Return how many samples of positive and of negative advantage a group keeps."""
        algorithm = self.config.algorithm
        n = self.config.rollout.n
        kept_samples = keep_budget(n, algorithm.selection_prune_ratio) - 1
        if kept_samples == 0:
            raise InputError(
                f"rollout.n={n} with algorithm.selection_prune_ratio={algorithm.selection_prune_ratio} keeps only the "
                "oracle of each group. Raise rollout.n, lower the ratio, or set algorithm.selection=false."
            )
        positive = algorithm.selection_positive_quota
        negative = algorithm.selection_negative_quota
        if positive is None:
            positive = kept_samples // 2 if negative is None else max(0, kept_samples - negative)
        if negative is None:
            negative = max(0, kept_samples - positive)
        if positive + negative != kept_samples:
            raise InputError(
                f"algorithm.selection_positive_quota={positive} and selection_negative_quota={negative} must sum to "
                f"{kept_samples}: rollout.n={n} keeps {kept_samples + 1} rows, and one is the oracle. Leave one unset."
            )
        return positive, negative


class Correction(Stage):
    """Centres and rescales the advantages of the rows that selection kept."""

    def enabled(self) -> bool:
        return self.config.algorithm.correction and self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        correct = bind_settings(correct_orarl_advantages, self.config.algorithm)
        return apply_to_rows(data, in_groups_with_oracle(data), correct)


def bind_settings(function: Callable[..., Any], section: Any) -> Strategy:
    """Bind the keywords of `function` to the config keys of the same names."""
    names = [name for name in inspect.signature(function).parameters if hasattr(section, name)]
    return partial(function, **{name: getattr(section, name) for name in names})


def in_groups_with_oracle(data: DataProto, samples: int | None = None) -> np.ndarray:  # [B] bool
    """Mark the rows of the groups that have their oracle and, if a number is given, that many samples."""
    is_oracle = oracle_rows(data).tolist()
    marked = np.zeros(len(data), dtype=bool)
    for rows in group_rows(data.non_tensor_batch["uid"]).values():
        has_oracle = any(is_oracle[row] for row in rows)
        has_samples = samples is None or len(rows) == samples + 1
        if has_oracle and has_samples:
            marked[rows] = True
    return marked


def apply_to_rows(
    data: DataProto, chosen: np.ndarray, function: Strategy, otherwise: Strategy | None = None
) -> tuple[DataProto, Metrics]:
    """Apply `function` to the chosen rows, and `otherwise` to the rest. Rows keep their order."""
    if chosen.all():
        return function(data)
    data = with_columns(data, _position=np.arange(len(data)))
    inside = take(data, chosen)
    outside = take(data, ~chosen)
    metrics: Metrics = {}
    if len(inside):
        inside, metrics = function(inside)
    if otherwise:
        outside, _ = otherwise(outside)
    joined = join([inside, outside])
    positions = joined.non_tensor_batch.pop("_position")
    return take(joined, positions.argsort()), metrics
