"""Decide, as a run goes, when it validates and when each of its phases ends.

An *adaptive* run, which is one of `algorithm=auto` that has validation records, plans the most steps that a phase may
take, and ends it earlier once `val/score` has levelled off. All decisions follow from the logged metrics, so a resumed
run makes the same ones. Only `trainer.minutes` looks at the clock.
"""

import logging
import math
from statistics import fmean, median
from typing import Any

from orarl.trainer.build import PreparedRun
from orarl.trainer.cost import step_cost, steps_left, validation_cost
from orarl.trainer.levelling import has_rl_levelled_off, has_sft_levelled_off
from orarl.trainer.logs.progress import TimeLeft
from orarl.trainer.phase import Phase, phase_at
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.schedule import ADAPTIVE_SFT_FACTOR

logger = logging.getLogger(__name__)

VALIDATION_SHARE = 0.1  # of a run's time
MIN_STEPS_BETWEEN_VALIDATIONS = 10
MAX_VALIDATIONS_IN_PHASE = 20  # each may write a checkpoint

MEMORISED_LOSS = 0.01  # in nats per token. Below it, further supervised steps only make the samples more alike

RECENT_STEPS = 5  # the last ones, which give the loss and the time of a step
STEADY_STEPS = 30  # the last ones, which give the time left


class Pacer:
    """Holds the run's length as it now stands, and moves the phases' ends."""

    def __init__(self, prepared: PreparedRun, run: RunFolder) -> None:
        self.prepared = prepared
        self.run = run
        self.settings = prepared.config.trainer
        self.phases = prepared.phases
        self.length = prepared.length
        self.total_steps = prepared.total_steps
        parent = run.metadata.parent
        self.first_step = parent.step if parent else 0  # what came before is not this run's doing
        self.step_seconds = {row["step"]: row["time/step_s"] for row in run.history() if "time/step_s" in row}
        self.val_every = [validation_interval(prepared, phase) for phase in self.phases]
        self.step_costs = [step_cost(phase) for phase in self.phases]

    def is_validation_due(self, step: int) -> bool:
        """Tell whether the run validates after this step."""
        phase = phase_at(self.phases, step)
        interval = self.val_every[-1 if phase is self.phases[-1] else 0]
        counted_from = phase.steps_before if self.settings.val_every is None else 0
        return step == phase.last_step or (interval > 0 and (step - counted_from) % interval == 0)

    def fit_to_minutes(self, metrics: dict[str, Any]) -> None:
        """With `trainer.minutes`, plan as many more steps as fit into the time that this step has left."""
        step = metrics["step"]
        if step <= self.first_step:
            return
        self.step_seconds[step] = metrics["time/step_s"]
        if self.settings.minutes is None:
            return
        first_timed = max(step - RECENT_STEPS, phase_at(self.phases, step).steps_before, self.first_step) + 1
        pace = median(self.step_seconds[number] for number in range(first_timed, step + 1))
        self.total_steps = step + max(0, round(self._budget_left_s(step) / pace))

        self.phases[-1].last_step = self.total_steps
        if len(self.phases) > 1:
            self.phases[0].last_step = min(self.length.supervised_steps, self.total_steps)

    def time_left(self, step: int) -> TimeLeft:
        """Estimate the training time after this step. A later phase's steps count by their cost in tokens."""
        requested = self.prepared.start.requested.trainer
        may_end_earlier = bool(self.settings.patience) or (self.length.adaptive and not requested.steps)
        if self.settings.minutes is not None:
            return TimeLeft(max(0, self._budget_left_s(step)), may_end_earlier)
        phase = phase_at(self.phases, step)
        first_timed = max(step - STEADY_STEPS, phase.steps_before, self.first_step) + 1
        pace = median(self.step_seconds[number] for number in range(first_timed, step + 1))
        steps = steps_left(self.phases, step, self.total_steps)
        cost = sum(count * cost for count, cost in zip(steps, self.step_costs, strict=True))
        return TimeLeft(pace * cost / self.step_costs[-1 if phase is self.phases[-1] else 0], may_end_earlier)

    def react_to_validation(self, metrics: dict[str, Any]) -> bool:
        """End the run or its supervised steps, if the logged scores say so. Return whether either has ended."""
        step = metrics["step"]
        if "val/score" not in metrics or step >= self.total_steps:
            return False
        reason = self._reason_to_end_run(metrics)
        if reason:
            logger.info("The run ends after step %d: %s.", step, reason)
            self.total_steps = step
            return True
        is_supervised = step < self.phases[-1].steps_before
        if is_supervised and self._may_end_phase(step) and self._is_sft_done():
            logger.info("SFT has levelled off after step %d, so RL begins.", step)
            self._end_supervised_steps(step)
            return True
        return False

    def store(self) -> None:
        """Write the length into `run.json`, from which a resumed run builds its phases."""
        metadata = self.run.metadata
        if (metadata.steps, metadata.length) != (self.total_steps, self.length):
            self.run.update_metadata(steps=self.total_steps, length=self.length)

    def _budget_left_s(self, step: int) -> float:
        assert self.settings.minutes is not None
        spent = sum(seconds for number, seconds in self.step_seconds.items() if self.first_step < number <= step)
        return 60 * self.settings.minutes - spent

    def _reason_to_end_run(self, metrics: dict[str, Any]) -> str | None:
        step = metrics["step"]
        method = self.phases[-1]
        if self.settings.patience:
            return self._reason_of_patience()
        requested = self.prepared.start.requested.trainer
        if requested.steps or requested.epochs or not self._may_end_phase(step):
            return None
        if metrics.get("val/greedy_pass@1") == 1:
            return "every validation record is right. Set trainer.steps to go on"
        if self.settings.minutes is not None:
            return None  # a few validations can miss a slow gain, and the time has been granted
        if step > method.steps_before and has_rl_levelled_off(self._scores_of(method), method.steps_before):
            return "RL has stopped raising val/score. Set trainer.steps to go on"
        return None

    def _reason_of_patience(self) -> str | None:
        """Early stopping by `trainer.patience`, which counts only the validations of the method's steps."""
        best = -math.inf
        without_gain = 0
        for row in self._scores_of(self.phases[-1]):
            if row["val/score"] > best + self.settings.min_gain:
                best = row["val/score"]
                without_gain = 0
            else:
                without_gain += 1
        if without_gain < self.settings.patience:
            return None
        return f"{without_gain} validations have not beaten {best:.3f}. Raise trainer.patience to go on"

    def _may_end_phase(self, step: int) -> bool:
        """A run's first phase takes at least a third of its steps. For supervised ones, that is usually an epoch."""
        if not self.length.adaptive:
            return False
        phase = phase_at(self.phases, step)
        return phase.steps_before > 0 or step * ADAPTIVE_SFT_FACTOR >= phase.last_step

    def _is_sft_done(self) -> bool:
        losses = [row["actor/loss"] for row in self.run.history() if "actor/loss" in row]
        has_memorised = fmean(losses[-RECENT_STEPS:]) < MEMORISED_LOSS
        constant = self.run.constant_response()
        constant_score = fmean(constant.scores) if constant else -math.inf
        return has_memorised or has_sft_levelled_off(self._scores_of(self.phases[0]), constant_score)

    def _scores_of(self, phase: Phase) -> list[dict[str, Any]]:
        """Return the validations of a phase, beginning with that of the weights which it started from."""
        return [row for row in self.run.scores() if row["step"] >= max(phase.steps_before, self.first_step)]

    def _end_supervised_steps(self, step: int) -> None:
        """Build the method's phase again, as a run that is resumed later will."""
        self.length = self.length._replace(supervised_steps=step)
        self.phases[0].last_step = step
        self.phases[-1] = self.prepared.method_phase(self.length)
        self.val_every[-1] = validation_interval(self.prepared, self.phases[-1])
        if self.settings.minutes is None:
            self.total_steps = self.phases[-1].last_step
        self.phases[-1].last_step = self.total_steps


def validation_interval(prepared: PreparedRun, phase: Phase) -> int:
    """Return the steps between a phase's validations, or 0 for none but the last.

    Unless `trainer.val_every` says, they take about a tenth of the time. That is counted in tokens and not in seconds,
    so that a seed gives the same run on any machine.
    """
    settings = prepared.config.trainer
    validation = prepared.validation
    if settings.val_every is not None or not validation.examples:
        return settings.val_every or 0

    training_cost = validation_cost(validation, phase) * (1 - VALIDATION_SHARE) / VALIDATION_SHARE
    interval = max(MIN_STEPS_BETWEEN_VALIDATIONS, training_cost / step_cost(phase))
    if settings.minutes is None:
        interval = max(interval, (phase.last_step - phase.steps_before) / MAX_VALIDATIONS_IN_PHASE)
    return math.ceil(interval)
