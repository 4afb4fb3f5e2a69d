"""Decide when to save a checkpoint, and keep the last whole step ready to be saved at any time."""

import logging
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orarl.algorithm.intervals import tie_margin
from orarl.batch import Metrics
from orarl.config.trainer import TrainerConfig
from orarl.runtime.process import report_checkpoint
from orarl.trainer.phase import Phase
from orarl.trainer.run.folder import RunFolder, prompt_ids_of, scores_of
from orarl.trainer.run.layout import CheckpointState, RunFingerprint
from orarl.trainer.run.state import capture_controllers, capture_phases
from orarl.workers.group import WorkerGroup

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """The controller's side of a step that is not on disk yet. The tensors stay in the workers."""

    metrics: dict[str, Any]
    states: bytes  # pickled, since the next step changes the sampler and the stages in place
    weights_version: list[int]  # while the workers still report this, their tensors are this step's


class Checkpointer:
    """Saves the last whole step, even if the next one has already begun and then failed."""

    def __init__(
        self,
        run: RunFolder,
        settings: TrainerConfig,
        fingerprint: RunFingerprint,
        phases: Sequence[Phase],
        workers: WorkerGroup,
    ) -> None:
        self.run = run
        self.settings = settings
        self.fingerprint = fingerprint
        self.phases = phases
        self.workers = workers
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()

    def snapshot(self, metrics: dict[str, Any], hooks_ran: bool = True) -> None:
        """Note the state of the step that these metrics are of. `hooks_ran` is about the stages' `after_update`."""
        state = CheckpointState(
            step=metrics["step"],
            metrics={},  # a validation may yet add to them
            hooks_ran=hooks_ran,
            fingerprint=self.fingerprint,
            phases=capture_phases(self.phases),
        )
        states = pickle.dumps((state, capture_controllers(self.phases)))
        self.unsaved = Snapshot(dict(metrics), states, self.workers.weights_version())

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        """Give a finished step these metrics, whether it is saved already or not."""
        if self.unsaved:
            self.unsaved = self.unsaved._replace(metrics=dict(metrics))
        elif metrics["step"] in self.run.checkpoints.steps():
            self.run.checkpoints.replace_metrics(metrics["step"], metrics)

    def is_due(self, metrics: Metrics) -> bool:
        """Tell whether the settings ask for a checkpoint of the step that these metrics are of."""
        settings = self.settings
        step = metrics["step"]
        if settings.save_every and step % settings.save_every == 0:
            return True
        if settings.save_minutes and time.monotonic() - self.saved_at > 60 * settings.save_minutes:
            return True
        if settings.export.isdecimal() and step == int(settings.export):
            return True
        return self.ties_with_best(metrics)

    def compare_with_best(self, answers: Sequence[dict[str, Any]]) -> Metrics:
        """Return `val/tie_margin` for a validation's lines, if there is a best checkpoint whose lines are kept."""
        best = self.run.checkpoints.best(self.fingerprint) if self.settings.keep_best else None
        best_scores = scores_of(self.run.answers(best.step)) if best else []
        if len(best_scores) != len(answers):
            return {}
        return {"val/tie_margin": tie_margin(scores_of(answers), best_scores, prompt_ids_of(answers))}

    def ties_with_best(self, metrics: Metrics) -> bool:
        """Tell whether these metrics have a score that no checkpoint clearly beats, and the best is to be kept."""
        if not self.settings.keep_best or "val/score" not in metrics:
            return False
        best = self.run.checkpoints.best(self.fingerprint)
        return best is None or best.is_tied_by(metrics)

    def save(self) -> None:
        """Write the last snapshot, unless it is on disk already, and delete the checkpoints that are not kept."""
        snapshot = self.unsaved
        if snapshot is None:
            return
        if self.workers.weights_version() != snapshot.weights_version:
            step = snapshot.metrics["step"]
            logger.error("Step %d cannot be saved, as the next had already changed the weights.", step)
            self.unsaved = None
            return
        state, controllers = pickle.loads(snapshot.states)
        state = replace(state, metrics=snapshot.metrics)
        self.run.checkpoints.save(state, controllers, self.workers.save_checkpoint)
        self.unsaved = None
        self.saved_at = time.monotonic()
        report_checkpoint()
        self.run.checkpoints.prune(self.settings.keep_last, self.settings.keep_best, self.settings.export)

    def save_after_error(self) -> None:
        """Save what can be saved, and say where the run can go on. A failure here must not hide the first error."""
        try:
            self.save()
        except Exception as error:
            logger.error("The last step could not be saved: %s", error)
            self.unsaved = None
        saved_steps = self.run.checkpoints.steps()
        if saved_steps:
            logger.info("Step %d is saved in %s. Run the same command to go on.", saved_steps[-1], self.run.path)
