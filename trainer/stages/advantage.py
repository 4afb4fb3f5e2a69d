"""The advantage estimator, and OraRL's selection and correction."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from orarl import plugins
from orarl.algorithm import compute_grpo_advantages, compute_orarl_advantages, correct_orarl_advantages
from orarl.algorithm.advantages import Strategy, get_strategy
from orarl.algorithm.groups import group_rows
from orarl.algorithm.selection import keep_budget, select_orarl_rollouts
from orarl.batch import Metrics, join, oracle_rows, take, with_columns
from orarl.errors import InputError
from orarl.trainer.stage import Context, Stage

if TYPE_CHECKING:
    from verl import DataProto


def with_settings(function: Callable[..., Any], section: Any) -> Strategy:
    """Bind the keywords of `function` to the config keys of the same names."""
    names = [name for name in inspect.signature(function).parameters if hasattr(section, name)]
    return partial(function, **{name: getattr(section, name) for name in names})


def with_oracle(data: DataProto, policy_rows: int | None = None) -> np.ndarray:  # [B] bool
    """The rows of groups that have their oracle and, if a number is given, that many policy rows."""
    is_oracle, chosen = oracle_rows(data).tolist(), np.zeros(len(data), dtype=bool)
    for rows in group_rows(data.non_tensor_batch["uid"]).values():
        if any(is_oracle[row] for row in rows) and policy_rows in (None, len(rows) - 1):
            chosen[rows] = True
    return chosen


def route(
    data: DataProto, chosen: np.ndarray, main: Strategy, other: Strategy | None = None
) -> tuple[DataProto, Metrics]:
    """Run `main` on the chosen rows. The others go around it, through `other` if given, and keep their places."""
    if chosen.all():
        return main(data)
    data = with_columns(data, _place=np.arange(len(data)))
    first, metrics = main(take(data, chosen)) if chosen.any() else (take(data, chosen), {})
    rest = take(data, ~chosen)
    joined = join([first, rest if other is None else other(rest)[0]])
    return take(joined, joined.non_tensor_batch.pop("_place").argsort()), metrics


class Advantage(Stage):
    """Turns rewards into advantages, with the estimator that the method names."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        algorithm = self.config.algorithm
        if algorithm.estimator == "orarl":
            orarl = with_settings(compute_orarl_advantages, algorithm)
            # A group without an oracle is GRPO's. The paper's ablation, with oracles off, only centres.
            scaled = algorithm.scale_rewards and algorithm.oracle
            plain = partial(compute_grpo_advantages, scale_rewards=scaled, epsilon=algorithm.epsilon)
            self.estimate: Strategy = lambda data: route(data, with_oracle(data), orarl, plain)
        else:
            if plugins.is_reference(algorithm.estimator):
                rule = plugins.load(algorithm.estimator, "algorithm.estimator")
                plugins.check_call(rule, algorithm.estimator_args, "algorithm.estimator_args")
            strategy = with_settings(get_strategy(algorithm.estimator), algorithm)
            self.estimate = partial(strategy, **algorithm.estimator_args)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return self.estimate(data)


class Selection(Stage):
    """Hands selection the regular groups only. One that lacks an oracle or a sample keeps all its rows."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.enabled():
            return
        algorithm, n = self.config.algorithm, self.config.rollout.n
        slots = keep_budget(n, algorithm.selection_prune_ratio) - 1
        if slots == 0:
            raise InputError(
                f"rollout.n={n} with algorithm.selection_prune_ratio={algorithm.selection_prune_ratio} keeps only the "
                "oracle of each group. Raise rollout.n, lower the ratio, or set algorithm.selection=false."
            )
        positive, negative = algorithm.selection_positive_quota, algorithm.selection_negative_quota
        if positive is None:
            positive = slots // 2 if negative is None else max(0, slots - negative)
        negative = max(0, slots - positive) if negative is None else negative
        if positive + negative != slots:
            raise InputError(
                f"algorithm.selection_positive_quota={positive} and selection_negative_quota={negative} must sum to "
                f"{slots}: rollout.n={n} keeps {slots + 1} rows, and one is the oracle. Leave one unset."
            )
        self.select = partial(
            select_orarl_rollouts,
            n_rollouts=n,
            prune_ratio=algorithm.selection_prune_ratio,
            positive_quota=positive,
            negative_quota=negative,
        )

    def enabled(self) -> bool:
        return self.config.algorithm.selection and self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        n = self.config.rollout.n
        regular = with_oracle(data, n)
        whole = regular.all() and len(data) == self.config.data.prompts_per_step * (n + 1)
        select = partial(self.select, world_size=self.context.workers.world_size if whole else 1)
        bypassed = len(set(data.non_tensor_batch["uid"][~regular]))
        data, metrics = route(data, regular, select)
        data.meta_info["global_token_num"] = data.batch["attention_mask"].sum(1).tolist()
        return data, metrics | {"orarl/groups_bypassing_selection": bypassed}


class Correction(Stage):
    """Centres and rescales the advantages of the rows that selection kept."""

    def enabled(self) -> bool:
        return self.config.algorithm.correction and self.config.algorithm.oracle

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        return route(data, with_oracle(data), with_settings(correct_orarl_advantages, self.config.algorithm))
