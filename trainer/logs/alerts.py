"""Detect the usual ways in which a run goes wrong from its metrics.

Each alert is raised once in a run, and names the setting to change. A metric that a run lacks reads as NaN, so every
comparison with it is false and the check stays silent.
"""

import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, NamedTuple

WINDOW = 8  # A symptom must last this many steps, because the few prompts of one step prove nothing.
HALF_WINDOW = WINDOW // 2

# These two are shares of the way from the lowest reward to the highest.
MASTERED = 0.6  # From here on, confident and identical responses are the goal, not a symptom.
MASTERED_WITH_ORACLES = 0.15  # Oracles go on teaching a model that has stopped exploring, so less is enough.

COLLAPSED_ENTROPY = 0.05  # nats
MAX_TRUNCATED_SHARE = 0.5
MAX_FLAT_SHARE = 0.75  # of the groups, in which all rows have the same reward
MAX_EMPTY_SHARE = 0.5
HARMLESS_LOGPROB_GAP = 0.02
SHRUNK_LENGTH = 3  # tokens


class Alert(NamedTuple):
    """A problem, the step at which it was detected, and the message for the user."""

    name: str
    step: int
    text: str


class BestValidation(NamedTuple):
    """The validation with the highest score so far."""

    step: int
    score: float
    train_reward: float  # the recent mean at that step, or NaN before training


class HealthMonitor:
    """Watches the metrics of each step in turn, and collects alerts. A resumed run passes its `history`."""

    def __init__(self, history: Iterable[dict[str, Any]] = ()) -> None:
        self.alerts: dict[str, Alert] = {}
        self.current: dict[str, Any] = {}
        self.reward_steps: list[dict[str, Any]] = []  # the first and the last WINDOW steps that have a reward
        self.lowest_reward = 0.0
        self.highest_reward = 1.0
        self.best_validation: BestValidation | None = None
        for metrics in history:
            self.update(metrics)

    def update(self, metrics: dict[str, Any]) -> list[Alert]:
        """Take in one step's metrics, and return the alerts that are new."""
        self.current = {key: value for key, value in metrics.items() if not _is_missing(value)}
        if "reward/mean" in self.current:
            self.reward_steps.append(self.current)
            del self.reward_steps[WINDOW:-WINDOW]
            self.lowest_reward = min(self.lowest_reward, self.current["reward/mean"])
            self.highest_reward = max(self.highest_reward, self.current["reward/max"])

        new_alerts = self._run_checks()

        # This follows the checks, which compare this step's score with the best of the earlier ones.
        score = self.current.get("val/score")
        if score is not None and (self.best_validation is None or score > self.best_validation.score):
            self.best_validation = BestValidation(self.current["step"], score, self.recent_mean("reward/mean"))
        return new_alerts

    def _run_checks(self) -> list[Alert]:
        if len(self.reward_steps) < WINDOW:
            return []
        new_alerts = []
        for name, check in CHECKS.items():
            if name in self.alerts:
                continue
            text = check(self)
            if text:
                self.alerts[name] = Alert(name, self.current["step"], text)
                new_alerts.append(self.alerts[name])
        return new_alerts

    def initial_mean(self, key: str) -> float:
        """Return a metric's mean over the run's first half window."""
        return _mean(self.reward_steps[:HALF_WINDOW], key)

    def recent_mean(self, key: str) -> float:
        """Return a metric's mean over the last half window."""
        return _mean(self.reward_steps[-HALF_WINDOW:], key)

    def sustained_mean(self, key: str) -> float:
        """Return the lower of a metric's means over the window's two halves, so that a passing spike does not count."""
        earlier_mean = _mean(self.reward_steps[-WINDOW:-HALF_WINDOW], key)
        return min(self.recent_mean(key), earlier_mean)

    @property
    def has_oracles(self) -> bool:
        """Tell whether the last step had oracle rows."""
        return "reward/oracle_mean" in self.reward_steps[-1]

    def has_reached(self, share: float) -> bool:
        """Tell whether the mean reward has come this share of the way from the lowest to the best possible."""
        best_possible = self.recent_mean("reward/oracle_mean") if self.has_oracles else self.highest_reward
        threshold = self.lowest_reward + share * (best_possible - self.lowest_reward)
        return _mean(self.reward_steps[-WINDOW:], "reward/mean") >= threshold


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # only NaN differs from itself


def _mean(steps: list[dict[str, Any]], key: str) -> float:
    values = [metrics[key] for metrics in steps if key in metrics]
    return fmean(values) if values else math.nan


def _check_entropy_collapse(monitor: HealthMonitor) -> str | None:
    initial = monitor.initial_mean("actor/entropy")
    recent = monitor.recent_mean("actor/entropy")
    has_collapsed = recent < min(COLLAPSED_ENTROPY, initial / 10)
    mastered = MASTERED_WITH_ORACLES if monitor.has_oracles else MASTERED
    if not has_collapsed or monitor.has_reached(mastered):
        return None
    return (
        f"Entropy is collapsing: it fell from {initial:.2f} to {recent:.3f}, while the reward is only "
        f"{monitor.recent_mean('reward/mean'):.2f}. The model has stopped trying other responses. Lower actor.lr, or "
        "set entropy.loss_coef."
    )


def _check_truncation(monitor: HealthMonitor) -> str | None:
    share = monitor.sustained_mean("rollout/truncated_share")
    if share > MAX_TRUNCATED_SHARE:
        return f"Most samples are cut off: {share:.0%} reach the token limit. Raise rollout.max_new_tokens."
    return None


def _check_flat_groups(monitor: HealthMonitor) -> str | None:
    share = monitor.sustained_mean("reward/flat_share")
    if math.isnan(share) or share <= MAX_FLAT_SHARE:
        return None
    symptom = f"Most groups carry no signal: in {share:.0%}, all rows have the same reward"
    if not monitor.has_reached(MASTERED):
        return (
            f"{symptom}, so none is better than another. Give labels that can be imitated and use algorithm=auto, or "
            "raise rollout.n or rollout.temperature."
        )
    if monitor.initial_mean("reward/flat_share") > MAX_FLAT_SHARE:
        return f"{symptom}, and it was high from the start. Use harder records, or algorithm.dynamic_sampling=true."
    return None  # The model has learned the task.


def _check_logprob_gap(monitor: HealthMonitor) -> str | None:
    initial = monitor.initial_mean("rollout/logprob_gap")
    recent = monitor.recent_mean("rollout/logprob_gap")
    if recent > max(HARMLESS_LOGPROB_GAP, 3 * initial):
        return (
            f"The sampler's gap grows: its log-probs differ from the trained model's by {recent:.3f}, up from "
            f"{initial:.3f}. Lower actor.lr or rollout.max_staleness, or use model.dtype=float32."
        )
    return None


def _check_overfitting(monitor: HealthMonitor) -> str | None:
    best = monitor.best_validation
    score = monitor.current.get("val/score")
    if best is None or score is None:
        return None
    reward_then = monitor.initial_mean("reward/mean") if math.isnan(best.train_reward) else best.train_reward
    reward_now = monitor.recent_mean("reward/mean")
    noise = (monitor.highest_reward - monitor.lowest_reward) / 20
    score_fell = best.score - score > max(monitor.current.get("val/score_margin", 0), noise)
    reward_rose = reward_now - reward_then > noise
    if score_fell and reward_rose:
        return (
            f"The reward rises while validation falls: since step {best.step}, the first went from {reward_then:.2f} "
            f"to {reward_now:.2f}, and the second from {best.score:.2f} to {score:.2f}. The model is overfitting, or "
            "has found a hole in the reward. Read samples/, and set trainer.export=best or reference.kl_loss_coef."
        )
    return None


def _check_shrinking_responses(monitor: HealthMonitor) -> str | None:
    initial = monitor.initial_mean("rollout/length_mean")
    recent = monitor.recent_mean("rollout/length_mean")
    mostly_empty = monitor.recent_mean("rollout/empty_share") > MAX_EMPTY_SHARE
    has_shrunk = recent < min(SHRUNK_LENGTH, initial / 4)
    if mostly_empty or (has_shrunk and not monitor.has_reached(MASTERED)):
        return (
            f"Responses shrink to nothing: from {initial:.0f} tokens to {recent:.1f}. See that reward.function gives "
            "an empty response less than a wrong one, and lower actor.lr."
        )
    return None


# Each check returns its message if the run has its problem.
CHECKS: dict[str, Callable[[HealthMonitor], str | None]] = {
    "entropy": _check_entropy_collapse,
    "cut_off": _check_truncation,
    "no_signal": _check_flat_groups,
    "gap": _check_logprob_gap,
    "overfitting": _check_overfitting,
    "shrinking": _check_shrinking_responses,
}
