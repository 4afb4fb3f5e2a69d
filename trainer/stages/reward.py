"""Stages that score rows, and decide from the scores which groups go on."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from orarl.algorithm.advantages import filter_by_reward_variance
from orarl.algorithm.groups import is_flat
from orarl.algorithm.shaping import apply_entropy_reward, apply_kl_penalty, apply_overlong_penalty
from orarl.batch import Metrics, join, on_last_token, oracle_rows, take, token_lists, with_columns
from orarl.errors import RunError
from orarl.runtime.grouping import group_rows
from orarl.trainer.by_source import logged_sources, metric_suffixes
from orarl.trainer.stage import REFERENCE, Context, Stage, run_stages
from orarl.types import Record
from orarl.workers.rewards.functions import NO_VERDICT, Failure, Outcome, Response

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)
LAST_PLACE_MARGIN = 0.1  # of the range of the scores


class Reward(Stage):
    """Scores every row. `reward.on_failure` says what becomes of one that could not be scored."""

    scores_rows = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        suffixes = metric_suffixes(logged_sources(example.record for example in context.loader.examples))
        self.source_suffixes = suffixes if len(suffixes) > 1 else {}

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        responses = _responses_of(data)
        records = [response.record for response in responses]
        outcomes = self.context.rewards.score(responses)
        is_scored = np.array([not isinstance(outcome, Failure) for outcome in outcomes])
        is_sample = ~oracle_rows(data)
        self._report_failures(responses, outcomes, any_sample_scored=bool(is_scored[is_sample].any()))

        keep = is_scored.copy()
        if self.config.reward.on_failure != "skip":
            # Neither an oracle nor a sample that the judge failed on ever gets a made-up score.
            keep |= is_sample & ~np.array([_lacks_verdict(outcome) for outcome in outcomes])
        uids = data.non_tensor_batch["uid"]
        groups_with_samples = set(uids[keep & is_sample])
        keep &= np.array([uid in groups_with_samples for uid in uids])

        scores = self._scores(outcomes, records)
        rewards = on_last_token(data, torch.from_numpy(scores))
        scored = with_columns(data, token_level_scores=rewards, token_level_rewards=rewards)

        metrics = component_means([outcomes[row] for row in np.flatnonzero(keep & is_sample)], "reward")
        metrics |= failure_counts([outcomes[row] for row in np.flatnonzero(is_sample)], "reward")
        metrics |= self._sample_metrics(scores, records, keep & is_sample)
        metrics |= _flat_share(scores, uids, keep)
        metrics |= _oracle_metrics(scores[~is_sample], is_scored[~is_sample])
        return take(scored, keep), metrics | self.context.rewards.take_usage()

    def _report_failures(
        self, responses: Sequence[Response], outcomes: Sequence[Outcome], any_sample_scored: bool
    ) -> None:
        report = failure_report(responses, outcomes)
        if report is None:
            return
        on_failure = self.config.reward.on_failure
        nothing_to_train_on = not any_sample_scored and (on_failure != "last" or any(map(_lacks_verdict, outcomes)))
        records = [response.record for response in responses]
        if on_failure == "stop" or nothing_to_train_on or self.context.rewards.is_down(records):
            raise RunError(f"{report}. Mend the reward, and run the same command to go on.")
        logger.warning(report)

    def _scores(self, outcomes: Sequence[Outcome], records: Sequence[Record]) -> np.ndarray:  # [B]
        scores = np.array([0.0 if isinstance(outcome, Failure) else outcome["overall"] for outcome in outcomes])
        if self.config.reward.on_failure == "last":
            for _, rows in self.context.rewards.split_by_pool(records):  # rows that have the same reward functions
                failed = [row for row in rows if isinstance(outcomes[row], Failure)]
                scores[failed] = last_place_score([outcomes[row] for row in rows])
        return scores

    def _sample_metrics(self, scores: np.ndarray, records: Sequence[Record], counted: np.ndarray) -> Metrics:
        metrics = {
            "reward/mean": float(scores[counted].mean()),
            "reward/std": float(scores[counted].std()),
            "reward/max": float(scores[counted].max()),
        }
        for source, rows in group_rows((record.source for record in records), counted).items():
            suffix = self.source_suffixes.get(str(source))
            if suffix:
                metrics[f"reward/mean/{suffix}"] = float(scores[rows].mean())
        return metrics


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
    """Dynamic sampling: runs the stages before it on new prompts, until as many groups are left as were drawn."""

    runs_on_empty_batch = True

    def enabled(self) -> bool:
        return self.config.algorithm.dynamic_sampling

    def connect(self, earlier: Sequence[Stage], later: Sequence[Stage]) -> None:
        self.earlier = earlier

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        wanted = self.context.current.last_draw_size
        parts = [data]
        rounds = [dict(self.context.current.metrics)]  # what the earlier stages reported in each round
        missing = max(0, wanted - len(set(data.non_tensor_batch["uid"])))
        while missing and len(rounds) <= self.config.algorithm.max_refills:
            reported: Metrics = {}
            drawn = run_stages(self.earlier, self.context.draw(), reported, round=len(rounds))
            groups = list(group_rows(drawn.non_tensor_batch["uid"]).values())[:missing]
            parts.append(take(drawn, sorted(row for rows in groups for row in rows)))
            rounds.append(reported)
            missing -= len(groups)
        if missing:
            self._report_short_batch(len(rounds), wanted, missing)

        metrics: Metrics = {"refill/draws": len(rounds), "refill/groups_missing": missing}
        for name in set().union(*rounds):
            metrics[name] = _combine_rounds(name, [reported[name] for reported in rounds if name in reported])
        filled = [part for part in parts if len(part)]
        return (join(filled) if filled else data), metrics

    def _report_short_batch(self, draws: int, wanted: int, missing: int) -> None:
        report = (
            f"Step {self.context.step}: after {draws} draws of {wanted} prompts, only {wanted - missing} of {wanted} "
            "groups have rewards that vary."
        )
        if not self.config.algorithm.allow_short_batch:
            raise RunError(
                f"{report} Raise algorithm.max_refills, set algorithm.allow_short_batch=true, or, if the model never "
                "succeeds, use algorithm=orarl."
            )
        logger.warning(report)


class RewardShaping(Stage):
    """Adds bonuses and penalties to the reward. It follows the filter, or length alone would keep a failed group."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.overlong_share = self.config.algorithm.overlong_share
        self.entropy_coef = self.config.entropy.reward_coef
        self.kl_coef = self.config.reference.kl_reward_coef
        self.models = [REFERENCE] if self.kl_coef else []

    def enabled(self) -> bool:
        return bool(self.overlong_share or self.entropy_coef or self.kl_coef)

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        context = self.context
        metrics: Metrics = {}
        if self.overlong_share:
            limits = torch.tensor([context.loader.token_limit(example) for example in data.non_tensor_batch["example"]])
            data, reported = apply_overlong_penalty(data, token_limit=limits, share=self.overlong_share)
            metrics |= reported
        if self.entropy_coef:
            data = context.with_log_probs(data, entropy=True)
            data, reported = apply_entropy_reward(data, coef=self.entropy_coef)
            metrics |= reported
        if self.kl_coef:
            data = context.with_reference(context.with_log_probs(data))
            data, reported = apply_kl_penalty(data, coef=self.kl_coef)
            metrics |= reported
        return data, metrics


def failure_report(responses: Sequence[Response], outcomes: Sequence[Outcome]) -> str | None:
    """Say how many responses could not be scored, and why the first could not. Return None if all were."""
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if not failures:
        return None
    where = responses[outcomes.index(failures[0])].record.where
    return f"{len(failures)} of {len(responses)} responses could not be scored. On {where}, {failures[0].detail}"


def failure_counts(outcomes: Sequence[Outcome], prefix: str) -> Metrics:
    """Count the responses that could not be scored, in all and by kind."""
    kinds = Counter(outcome.kind for outcome in outcomes if isinstance(outcome, Failure))
    by_kind = {f"{prefix}/failures/{kind}": count for kind, count in kinds.items()}
    return {f"{prefix}/failures": kinds.total(), **by_kind}


def component_means(outcomes: Sequence[Outcome], prefix: str) -> Metrics:
    """Average each component over the responses that have it. One that could not be scored counts as 0."""
    scored = [outcome for outcome in outcomes if not isinstance(outcome, Failure)]
    zeros = [0.0] * (len(outcomes) - len(scored))
    metrics = {}
    for name in sorted(set().union(*scored) - {"overall"}):
        values = [outcome[name] for outcome in scored if name in outcome]
        metrics[f"{prefix}/{name}"] = float(np.mean(values + zeros))
    return metrics


def last_place_score(outcomes: Sequence[Outcome]) -> float:
    """Return the score of a response that breaks the reward: 0 if all others earned more, else a little below any."""
    scores = [outcome["overall"] for outcome in outcomes if not isinstance(outcome, Failure)]
    if not scores or min(scores) > 0:
        return 0.0
    score_range = max(scores) - min(scores)
    return min(scores) - LAST_PLACE_MARGIN * (score_range or 1)


def _responses_of(data: DataProto) -> list[Response]:
    columns = data.non_tensor_batch
    episodes = columns.get("episode", [None] * len(data))
    truncated = columns.get("truncated", np.zeros(len(data), dtype=bool)).tolist()
    responses = []
    for row, ids in enumerate(token_lists(data)):
        text = columns["response_text"][row]
        record = columns["example"][row].record
        responses.append(Response(text, ids, record, episodes[row], truncated[row], group=columns["uid"][row]))
    return responses


def _lacks_verdict(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.kind == NO_VERDICT


def _flat_share(scores: np.ndarray, uids: np.ndarray, kept: np.ndarray) -> Metrics:
    groups = [rows for rows in group_rows(uids, kept).values() if len(rows) > 1]
    if not groups:
        return {}
    flat = sum(is_flat(torch.from_numpy(scores[rows])[None]).item() for rows in groups)
    return {"reward/flat_share": flat / len(groups)}


def _oracle_metrics(scores: np.ndarray, is_scored: np.ndarray) -> Metrics:
    metrics: Metrics = {}
    if is_scored.any():
        metrics["reward/oracle_mean"] = float(scores[is_scored].mean())
    if not is_scored.all():
        metrics["reward/oracle_failures"] = int((~is_scored).sum())
    return metrics


def _combine_rounds(name: str, values: Sequence[float]) -> float:
    """Combine a metric over the draws of one step. Extremes stay extremes, counts add up, and the rest are means."""
    if name.endswith(("/max", "_max")):
        return max(values)
    if name.endswith(("/min", "_min")):
        return min(values)
    if isinstance(values[0], int):
        return sum(values)
    return sum(values) / len(values)
