"""The usual ways in which a run goes wrong, read from its metrics. Each is said once, with the setting to change."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, NamedTuple

WINDOW = 8  # steps that a finding must hold for, as one step's few prompts prove nothing
MASTERED = 0.6  # of the way from the lowest reward to the highest. From there on, sure and equal replies are the aim
LEARNING = 0.15  # the same, where oracles go on teaching a model that has stopped exploring


class Alert(NamedTuple):
    name: str
    step: int
    text: str


class HealthMonitor:
    """Hears each step's metrics in turn."""

    def __init__(self, history: Iterable[dict[str, Any]] = ()) -> None:
        self.sampled: list[dict[str, Any]] = []  # the first and the last WINDOW steps that have a reward
        self.low, self.high = 0.0, 1.0
        self.best: tuple[int, float, float] | None = None  # step, val/score and the training reward then
        self.now: dict[str, Any] = {}
        self.findings: dict[str, Alert] = {}
        for metrics in history:
            self.hear(metrics)

    def hear(self, metrics: dict[str, Any]) -> list[Alert]:
        """Returns what is new."""
        self.now = metrics = {key: value for key, value in metrics.items() if value is not None and value == value}
        if "reward/mean" in metrics:
            self.sampled.append(metrics)
            del self.sampled[WINDOW:-WINDOW]
            self.low, self.high = min(self.low, metrics["reward/mean"]), max(self.high, metrics["reward/max"])
        checks = CHECKS.items() if len(self.sampled) >= WINDOW else ()
        new = [
            Alert(name, metrics["step"], text)
            for name, check in checks
            if name not in self.findings and (text := check(self))
        ]
        self.findings |= {finding.name: finding for finding in new}
        if "val/score" in metrics and (self.best is None or metrics["val/score"] > self.best[1]):
            self.best = metrics["step"], metrics["val/score"], self.lately("reward/mean")
        return new

    def at_first(self, key: str) -> float:
        return _mean(self.sampled[: WINDOW // 2], key)

    def lately(self, key: str) -> float:
        return _mean(self.sampled[-WINDOW // 2 :], key)

    def lasting(self, key: str) -> float:
        """The lower of the window's two halves, so that what is passing does not count."""
        return min(self.lately(key), _mean(self.sampled[-WINDOW : -WINDOW // 2], key))

    @property
    def has_oracles(self) -> bool:
        return "reward/oracle_mean" in self.sampled[-1]

    def has_reached(self, share: float) -> bool:
        top = self.lately("reward/oracle_mean") if self.has_oracles else self.high
        return _mean(self.sampled[-WINDOW:], "reward/mean") >= self.low + share * (top - self.low)


def _mean(rows: list[dict[str, Any]], key: str) -> float:
    """Not a number if no row has it, so that every comparison is false."""
    return fmean([row[key] for row in rows if key in row] or [float("nan")])


def _entropy(run: HealthMonitor) -> str | None:
    first, now = run.at_first("actor/entropy"), run.lately("actor/entropy")
    if now < min(0.05, first / 10) and not run.has_reached(LEARNING if run.has_oracles else MASTERED):
        return (
            f"Entropy is collapsing: it fell from {first:.2f} to {now:.3f}, while the reward is only "
            f"{run.lately('reward/mean'):.2f}. The model has stopped trying other replies. Lower actor.lr, or set "
            "entropy.loss_coef."
        )
    return None


def _cut_off(run: HealthMonitor) -> str | None:
    if (share := run.lasting("rollout/truncated_share")) > 0.5:
        return f"Most samples are cut off: {share:.0%} reach the token limit. Raise rollout.max_new_tokens."
    return None


def _no_signal(run: HealthMonitor) -> str | None:
    if (share := run.lasting("reward/flat_share")) <= 0.75:
        return None
    found = f"Most groups carry no signal: in {share:.0%}, all rows have the same reward"
    if not run.has_reached(MASTERED):
        return (
            f"{found}, so none is better than another. Give labels that can be imitated and use algorithm=auto, or "
            "raise rollout.n or rollout.temperature."
        )
    if run.at_first("reward/flat_share") > 0.75:
        return f"{found}, and it was high from the start. Use harder records, or algorithm.dynamic_sampling=true."
    return None


def _gap(run: HealthMonitor) -> str | None:
    first, now = run.at_first("rollout/logprob_gap"), run.lately("rollout/logprob_gap")
    if now > max(0.02, 3 * first):
        return (
            f"The sampler's gap grows: its log-probs differ from the trained model's by {now:.3f}, up from "
            f"{first:.3f}. Lower actor.lr, set workers.sampler_ranks=0, or use model.dtype=float32."
        )
    return None


def _overfitting(run: HealthMonitor) -> str | None:
    if "val/score" not in run.now or run.best is None:
        return None
    step, best, then = run.best
    then, now, span = (
        then if then == then else run.at_first("reward/mean"),
        run.lately("reward/mean"),
        run.high - run.low,
    )
    if best - run.now["val/score"] > max(run.now.get("val/score_margin", 0), span / 20) and now - then > span / 20:
        return (
            f"The reward rises while validation falls: since step {step}, the first went from {then:.2f} to {now:.2f}, "
            f"and the second from {best:.2f} to {run.now['val/score']:.2f}. The model learns its records by heart, or "
            "has found a hole in the reward. Read samples/, and set trainer.export=best or reference.kl_loss_coef."
        )
    return None


def _shrinking(run: HealthMonitor) -> str | None:
    first, now = run.at_first("rollout/length_mean"), run.lately("rollout/length_mean")
    if run.lately("rollout/empty_share") > 0.5 or (now < min(3, first / 4) and not run.has_reached(MASTERED)):
        return (
            f"Replies shrink to nothing: from {first:.0f} tokens to {now:.1f}. See that reward.function gives an empty "
            "reply less than a wrong one, and lower actor.lr."
        )
    return None


CHECKS: dict[str, Callable[[HealthMonitor], str | None]] = {
    "entropy": _entropy,
    "cut_off": _cut_off,
    "no_signal": _no_signal,
    "gap": _gap,
    "overfitting": _overfitting,
    "shrinking": _shrinking,
}
