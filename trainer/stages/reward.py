"""Stages that score rows, and decide from the scores which groups go on."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from orarl.algorithm.advantages import filter_by_reward_variance
from orarl.algorithm.groups import group_rows, is_flat
from orarl.algorithm.shaping import apply_entropy_reward, apply_kl_penalty, apply_overlong_penalty
from orarl.batch import Metrics, join, on_last_token, oracle_rows, take, token_lists, with_columns
from orarl.errors import RunError
from orarl.trainer.by_source import logged_sources, metric_suffixes
from orarl.trainer.stage import REFERENCE, Context, Stage, run_stages
from orarl.workers.rewards.functions import Failure, Response
from orarl.workers.rewards.pool import Outcome

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)


def failure_report(answers: Sequence[Response], outcomes: Sequence[Outcome]) -> str | None:
    failed = [(a, outcome) for a, outcome in zip(answers, outcomes, strict=True) if isinstance(outcome, Failure)]
    if not failed:
        return None
    answer, failure = failed[0]
    return f"{len(failed)} of {len(answers)} responses could not be scored. On {answer.record.where}, {failure.detail}"


def failure_counts(outcomes: Sequence[Outcome], prefix: str) -> Metrics:
    kinds = Counter(outcome.kind for outcome in outcomes if isinstance(outcome, Failure))
    return {f"{prefix}/failures": kinds.total(), **{f"{prefix}/failures/{kind}": n for kind, n in kinds.items()}}


def component_means(outcomes: Sequence[Outcome], prefix: str) -> Metrics:
    """Each component's mean, over the answers that have it. One that could not be scored counts as 0."""
    scored = [outcome for outcome in outcomes if not isinstance(outcome, Failure)]
    names, failed = sorted({name for outcome in scored for name in outcome} - {"overall"}), len(outcomes) - len(scored)
    return {f"{prefix}/{name}": float(np.mean([s[name] for s in scored if name in s] + [0] * failed)) for name in names}


def last_place(outcomes: Sequence[Outcome]) -> float:
    """The score of a reply that breaks the reward: 0 if all others earned more, else a little less than any."""
    scores = [outcome["overall"] for outcome in outcomes if not isinstance(outcome, Failure)]
    if not scores or min(scores) > 0:
        return 0.0
    return min(scores) - 0.1 * (max(scores) - min(scores) or 1)


def over_draws(name: str, values: Sequence[float]) -> float:
    """Combine a metric over the draws of one step. Extremes stay extremes, counts add up, and the rest are means."""
    if name.endswith(("/max", "_max")):
        return max(values)
    if name.endswith(("/min", "_min")):
        return min(values)
    return sum(values) if isinstance(values[0], int) else sum(values) / len(values)


class Reward(Stage):
    """Scores every row, and deals with those that could not be scored."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        suffixes = metric_suffixes(logged_sources(example.record for example in context.source.examples))
        self.suffixes = suffixes if len(suffixes) > 1 else {}

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        columns, policy, on_failure = data.non_tensor_batch, ~oracle_rows(data), self.config.reward.on_failure
        records = [example.record for example in columns["example"]]
        episodes, cut = columns.get("episode", [None] * len(data)), columns.get("truncated", np.zeros(len(data), bool))
        answers = list(map(Response, columns["response_text"], token_lists(data), records, episodes, cut.tolist()))
        outcomes = self.context.rewards.score(answers)
        scored = np.array([not isinstance(outcome, Failure) for outcome in outcomes])
        sampled = [outcomes[row] for row in np.flatnonzero(policy)]
        if report := failure_report(answers, outcomes):
            nothing_left = on_failure != "last" and not scored[policy].any()
            if on_failure == "stop" or nothing_left or self.context.rewards.is_down(records):
                raise RunError(f"{report}. Mend the reward, and run the same command to go on.")
            logger.warning(report)

        keep = scored | (policy & (on_failure != "skip"))  # an oracle never gets a made-up score
        alive = set(columns["uid"][keep & policy])
        keep &= np.array([uid in alive for uid in columns["uid"]])
        scores = np.array([0.0 if isinstance(outcome, Failure) else outcome["overall"] for outcome in outcomes])
        for _, rows in self.context.rewards.shares(records) if on_failure == "last" else ():
            scores[[row for row in rows if not scored[row]]] = last_place([outcomes[row] for row in rows])
        rewards = on_last_token(data, torch.from_numpy(scores))
        metrics = component_means([outcomes[row] for row in np.flatnonzero(keep & policy)], "reward")
        metrics |= failure_counts(sampled, "reward")
        metrics |= {f"reward/{how}": float(getattr(np, how)(scores[keep & policy])) for how in ("mean", "std", "max")}
        for source, rows in group_rows((record.source for record in records), keep & policy).items():
            if suffix := self.suffixes.get(str(source)):
                metrics[f"reward/mean/{suffix}"] = float(scores[rows].mean())
        if groups := [rows for rows in group_rows(columns["uid"], keep).values() if len(rows) > 1]:
            flat = (is_flat(torch.from_numpy(scores[rows])[None]).item() for rows in groups)
            metrics["reward/flat_share"] = sum(flat) / len(groups)
        if (~policy & scored).any():
            metrics["reward/oracle_mean"] = float(scores[~policy & scored].mean())
        if lost := int((~policy & ~scored).sum()):
            metrics["reward/oracle_failures"] = lost
        return take(with_columns(data, token_level_scores=rewards, token_level_rewards=rewards), keep), metrics


class VarianceFilter(Stage):
    """Drops the groups whose rewards hardly differ, as they teach nothing."""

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

    def enabled(self) -> bool:
        return self.config.algorithm.dynamic_sampling

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        wanted, algorithm = len(data), self.config.algorithm
        parts, missing = [], wanted
        rounds: list[Metrics] = []
        while missing and len(rounds) <= algorithm.max_refills:
            part, reported = run_stages(self.inner, self.context.draw() if rounds else data)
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
        for name in {name for reported in rounds for name in reported}:
            metrics[name] = over_draws(name, [reported[name] for reported in rounds if name in reported])
        return (join([part for part in parts if len(part)]) if missing < wanted else parts[0]), metrics

    def after_update(self, metrics: Metrics) -> Metrics:
        return {name: value for stage in self.inner for name, value in stage.after_update(metrics).items()}

    def state_dict(self) -> dict[str, object]:
        return {stage.name: stage.state_dict() for stage in self.inner}

    def load_state_dict(self, state: dict) -> None:
        for stage in self.inner:
            if stage.name in state:
                stage.load_state_dict(state[stage.name])


class RewardShaping(Stage):
    """Bonuses and penalties in the reward. They follow the filter, or length alone would keep a failed group."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.models = [REFERENCE] if self.config.reference.kl_reward_coef else []

    def enabled(self) -> bool:
        config = self.config
        return bool(config.algorithm.overlong_share or config.entropy.reward_coef or config.reference.kl_reward_coef)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        overlong: Metrics = {}
        bonus: Metrics = {}
        penalty: Metrics = {}
        if share := self.config.algorithm.overlong_share:
            limits = torch.tensor(list(map(self.context.source.limit, data.non_tensor_batch["example"])))
            data, overlong = apply_overlong_penalty(data, token_limit=limits, share=share)
        if coef := self.config.entropy.reward_coef:
            data, bonus = apply_entropy_reward(self.context.with_log_probs(data, entropy=True), coef=coef)
        if coef := self.config.reference.kl_reward_coef:
            data, penalty = apply_kl_penalty(self.context.with_reference(self.context.with_log_probs(data)), coef=coef)
        return data, overlong | bonus | penalty
