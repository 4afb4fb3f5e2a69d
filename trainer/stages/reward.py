"""Stages that score rows, and decide from the scores which groups go on."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from orarl.algorithm.advantages import filter_by_reward_variance
from orarl.algorithm.groups import group_rows
from orarl.algorithm.shaping import apply_entropy_reward, apply_kl_penalty
from orarl.batch import Metrics, join, on_last_token, oracle_rows, take, token_lists, with_columns
from orarl.errors import RunError
from orarl.trainer.stage import Stage, run_stages
from orarl.workers.rewards.functions import Answer, Components, Failure

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)


def settle_failures(
    answers: Sequence[Answer], outcomes: Sequence[Components | Failure], policy: str, prefix: str
) -> Metrics:
    """Count and report the answers that could not be scored. Stop if the policy says so, or if none could."""
    failed = [(a, outcome) for a, outcome in zip(answers, outcomes, strict=True) if isinstance(outcome, Failure)]
    if failed:
        report = f"{len(failed)} of {len(answers)} responses could not be scored. "
        report += f"On {failed[0][0].record.where}, {failed[0][1].detail}"
        if policy == "stop" or len(failed) == len(answers):
            raise RunError(report)
        logger.warning(report)
    kinds = Counter(failure.kind for _, failure in failed)
    return {f"{prefix}/failures": len(failed), **{f"{prefix}/failures/{kind}": n for kind, n in kinds.items()}}


def component_means(outcomes: Sequence[Components | Failure], prefix: str) -> Metrics:
    """Each component's mean, over the answers that have it."""
    scored = [outcome for outcome in outcomes if not isinstance(outcome, Failure)]
    names = sorted({name for outcome in scored for name in outcome} - {"overall"})
    return {f"{prefix}/{name}": float(np.mean([s[name] for s in scored if name in s])) for name in names}


class Reward(Stage):
    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        columns, policy, on_failure = data.non_tensor_batch, ~oracle_rows(data), self.config.reward.on_failure
        records = [example.record for example in columns["example"]]
        episodes = columns.get("episode", [None] * len(data))
        answers = list(map(Answer, columns["response_text"], token_lists(data), records, episodes))
        outcomes = self.context.rewards.score(answers)
        sampled = [outcomes[row] for row in np.flatnonzero(policy)]
        counts = settle_failures([answers[row] for row in np.flatnonzero(policy)], sampled, on_failure, "reward")
        scores = np.array([np.nan if isinstance(o, Failure) else o["overall"] for o in outcomes])
        scored = ~np.isnan(scores)
        if lost := np.flatnonzero(~policy & ~scored).tolist():
            counts["reward/oracle_failures"] = len(lost)
            if on_failure == "stop":
                settle_failures([answers[row] for row in lost], [outcomes[row] for row in lost], on_failure, "reward")

        keep = scored | (policy & (on_failure == "zero"))  # an oracle never gets a made-up score
        alive = set(columns["uid"][keep & policy])
        keep &= np.array([uid in alive for uid in columns["uid"]])
        scores = np.nan_to_num(scores)
        rewards = on_last_token(data, torch.from_numpy(scores))
        metrics = component_means(sampled, "reward") | counts
        metrics |= {f"reward/{how}": float(getattr(np, how)(scores[keep & policy])) for how in ("mean", "std", "max")}
        if (~policy & scored).any():
            metrics["reward/oracle_mean"] = float(scores[~policy & scored].mean())
        return take(with_columns(data, token_level_scores=rewards, token_level_rewards=rewards), keep), metrics


class VarianceFilter(Stage):
    def enabled(self) -> bool:
        return self.config.algorithm.variance_filter or self.config.algorithm.dynamic_sampling

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        algorithm = self.config.algorithm
        data, metrics = filter_by_reward_variance(
            data, variance_threshold=algorithm.variance_threshold, group_by=algorithm.group_by
        )
        if not len(data) and not algorithm.dynamic_sampling:
            logger.warning("Step %d: no group's rewards vary, so there is no update.", self.context.step)
        return data, metrics


class Refill(Stage):
    """Dynamic sampling: run the stages before this one on new prompts, until as many groups are left as were asked."""

    inner: Sequence[Stage] = ()

    def enabled(self) -> bool:
        return self.config.algorithm.dynamic_sampling

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        wanted, algorithm = len(data), self.config.algorithm
        parts, missing = [], wanted
        rounds: list[Metrics] = []
        while missing and len(rounds) <= algorithm.max_refills:
            part, reported = run_stages(self.inner, self.context.draw(wanted) if rounds else data)
            groups = list(group_rows(part.non_tensor_batch["uid"]).values())[:missing]
            parts.append(take(part, sorted(row for rows in groups for row in rows)))
            rounds.append(reported)
            missing -= len(groups)
        if missing:
            report = (
                f"Step {self.context.step}: after {len(rounds)} draws of {wanted} prompts, only {wanted - missing} of "
                f"{wanted} groups have rewards that vary."
            )
            if not algorithm.allow_short_batch:
                raise RunError(
                    f"{report} Raise algorithm.max_refills, set algorithm.allow_short_batch=true, or, if the model "
                    "never succeeds, use algorithm=orarl."
                )
            logger.warning(report)
        metrics: Metrics = {"refill/draws": len(rounds), "refill/groups_missing": missing}
        for name in {name for reported in rounds for name in reported}:  # counts add up; the rest are means
            values = [reported[name] for reported in rounds if name in reported]
            metrics[name] = sum(values) if isinstance(values[0], int) else sum(values) / len(values)
        return (join([part for part in parts if len(part)]) if missing < wanted else parts[0]), metrics

    def after_update(self, metrics: Metrics) -> Metrics:
        return {name: value for stage in self.inner for name, value in stage.after_update(metrics).items()}

    def state_dict(self) -> dict[str, object]:
        return {stage.name: stage.state_dict() for stage in self.inner}

    def load_state_dict(self, state: dict) -> None:
        for stage in self.inner:
            stage.load_state_dict(state[stage.name])


class RewardShaping(Stage):
    """The entropy bonus and the KL penalty, where they are part of the reward."""

    def enabled(self) -> bool:
        return bool(self.config.entropy.reward_coef or self.config.reference.kl_reward_coef)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        bonus: Metrics = {}
        penalty: Metrics = {}
        if coef := self.config.entropy.reward_coef:
            data, bonus = apply_entropy_reward(self.context.with_log_probs(data, entropy=True), coef=coef)
        if coef := self.config.reference.kl_reward_coef:
            data, penalty = apply_kl_penalty(self.context.with_reference(self.context.with_log_probs(data)), coef=coef)
        return data, bonus | penalty
