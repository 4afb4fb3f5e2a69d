"""The `Trainer` owns the state of a training run. Read `fit` and `step` first: they are the algorithm."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from orarl.batch import Metrics, with_columns
from orarl.config.schema import Config
from orarl.errors import InputError, Stopped
from orarl.trainer import user_batches
from orarl.trainer.build import open_run
from orarl.trainer.checkpointer import Checkpointer
from orarl.trainer.constant_response import best_constant_response
from orarl.trainer.logs.progress import Progress
from orarl.trainer.logs.step_log import StepLog
from orarl.trainer.pacing import Pacer
from orarl.trainer.phase import Phase, phase_at
from orarl.trainer.run import export
from orarl.trainer.run.best import export_rule
from orarl.trainer.run.changes import Change, ChangeKind
from orarl.trainer.run.checkpoints import TENSORS
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import CheckpointState
from orarl.trainer.signals import StopSignals
from orarl.trainer.stage import REFERENCE, Stage, StepState, run_stages

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)
Callback = Callable[[Any, dict[str, Any]], None]  # called with the trainer and a step's metrics
Self = TypeVar("Self", bound="Trainer")
NO_UPDATE = {"actor/updates": 0, "actor/loss": 0.0, "actor/grad_norm": 0.0}  # where no row reached the update


class Trainer:
    """Trains one model in one run folder. If the folder holds checkpoints, it goes on from the last one."""

    def __init__(self, config: Config, *, resume: bool = False, callbacks: Sequence[Callback] = ()) -> None:
        """Check the inputs, claim the run folder and load the model.

        With `resume`, the run goes on although code that was passed as an object may have changed.
        """
        with ExitStack() as self._resources:
            opened = self._resources.enter_context(open_run(config, resume))
            self.config = opened.prepared.config
            self.run = opened.run
            self.callbacks = list(callbacks)
            self.global_step = 0  # the number of finished steps
            self.metrics: dict[str, Any] = {}  # of the last finished step

            self._prepared = opened.prepared
            self._phases = opened.prepared.phases
            self.workers = opened.workers.actors
            self._samplers = opened.workers.samplers
            self._validator = opened.validator
            self._log = StepLog(self.run, self.config.trainer, opened.send_to_trackers)
            self._checkpointer = Checkpointer(
                self.run, self.config.trainer, opened.fingerprint, self._phases, self.workers
            )
            self._pacer = Pacer(opened.prepared, self.run)
            self._progress = Progress()
            self._signals = StopSignals()
            self._step: StepState | None = None  # the step in progress
            self._objective_phase: Phase | None = None  # the phase whose objective the workers have
            self._has_constant_response = False
            self._stop_requested = False
            self._closed = False

            if opened.checkpoint is None:
                self._log.rewind(None)
            else:
                self._resume(opened.checkpoint)
            self._resources = self._resources.pop_all()
        weakref.finalize(self, self._resources.close)

    # The algorithm

    def fit(self) -> Any:
        """Train to the end of the run, or until `stop` is called. Then save, and return the run."""
        self._stop_requested = False
        self._validate_before_training()
        with self._saving_on_error(), self._progress.shown():
            while not self.should_stop:
                self.step()
            if self._stop_requested:
                self._end_early()
            self.save()
        return self.run

    def step(self) -> dict[str, Any]:
        """Take one whole step of the method, and return its metrics."""
        batch = self.rollout()
        batch = self.score(batch)
        batch = self.advantages(batch)
        return self.update(batch)

    def rollout(self, records: Any = None, source: str | None = None) -> DataProto:
        """Sample a group of responses to each record, and add its oracle if the method has them.

        Without `records`, the run's sampler draws the next ones. `source` names the training source that they are
        read like, where the run has several.
        """
        self._begin_step()
        examples = None
        if records is not None:
            examples = user_batches.build_examples(self._prepared, self._phase, records, source)
        batch = self._phase.context.draw(examples)
        return self._run(self._phase.pipeline.rollout, batch)

    def score(self, batch: DataProto) -> DataProto:
        """Add the rewards, and drop the groups that the method filters out."""
        return self._run(self._phase.pipeline.score, batch)

    def advantages(self, batch: DataProto) -> DataProto:
        """Run the method's stages. For OraRL those are advantages, selection, correction and MaxEnt."""
        return self._run(self._phase.pipeline.advantages, batch)

    def update(self, batch: DataProto) -> dict[str, Any]:
        """Update the weights. This ends the step: it is logged, and validated and saved if that is due."""
        step = self._begin_step()
        phase = self._phase
        batch = user_batches.checked_for_update(batch, step.global_step)
        with self._saving_on_error():
            step.metrics |= phase.loader.end_step(step.global_step)
            with step.timed("look_ahead"):
                phase.prefetch_media()
            self._run(phase.pipeline.update, batch)
            with step.timed("look_ahead"):
                phase.async_rollout.end_step(step.global_step)
            self._end_step(step)
        return dict(self.metrics)

    # What a user may do between steps

    def validate(self) -> Metrics:
        """Score the model on the validation records. The result is logged with the last finished step."""
        self._check_open()
        with self._saving_on_error():
            scores = self._run_validation()
            self._log.amend(self.metrics, scores)
            if self._checkpointer.ties_with_best(self.metrics):
                self._checkpointer.save()
        return scores

    def save(self) -> None:
        """Write a checkpoint of the last finished step, and export the model into the run folder."""
        self._check_open()
        if self.global_step == 0:
            raise InputError("There is nothing to save, as no step has been taken. Call update, step or fit first.")
        with self._saving_on_error():
            self._checkpointer.save()
            self._export()

    def stop(self) -> None:
        """End `fit` after the current step. The same call again resumes the run."""
        self._stop_requested = True

    @property
    def total_steps(self) -> int:
        """The run's length as it now stands. Its scores, or `trainer.minutes`, may yet change it."""
        return self._pacer.total_steps

    @property
    def should_stop(self) -> bool:
        """Whether the run has reached its length, or `stop` was called."""
        return self._stop_requested or self.global_step >= self.total_steps

    def close(self) -> None:
        """Save the last finished step, stop the workers, and release the run folder."""
        self.__exit__(None, None, None)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if error is None:
                self._checkpointer.save()
            elif self._checkpointer.unsaved:
                self._checkpointer.save_after_error()
        finally:
            self._resources.__exit__(kind, error, traceback)

    # The beginning and the end of a step

    @property
    def _phase(self) -> Phase:
        """The phase of the step that is in progress, or comes next."""
        return phase_at(self._phases, self.global_step + 1)

    def _begin_step(self) -> StepState:
        """Return the step in progress. If there is none, begin the next."""
        self._check_open()
        if self._step is not None:
            return self._step
        self._validate_before_training()
        global_step = self.global_step + 1
        phase = self._phase
        lr_scale = phase.lr_scale(global_step)
        if global_step > self.total_steps and lr_scale == 0:
            raise InputError(
                f"Step {global_step} is past the {self.total_steps} steps in which actor.lr_schedule="
                f"{phase.config.actor.lr_schedule} takes the rate to 0. Set trainer.steps to your loop's length."
            )
        if phase is not self._objective_phase:
            self._enter_phase(phase)
        self._step = StepState(global_step, lr_scale, self.workers, self._samplers)
        phase.context.current = self._step
        return self._step

    def _run(self, stages: Sequence[Stage], batch: DataProto) -> DataProto:
        step = self._begin_step()
        batch = run_stages(stages, batch, step.metrics)
        return with_columns(batch)  # a new one, so that columns which the caller adds do not enter the step's trace

    def _enter_phase(self, phase: Phase) -> None:
        self.workers.set_objective(phase.context.objective)
        self._objective_phase = phase
        if self.global_step == phase.steps_before > 0:
            # The method starts as a new run from these weights would: with a fresh optimiser and reference.
            self.workers.reset_optimizer()
            if REFERENCE in phase.models:
                self.workers.ema_update(REFERENCE, 0.0)

    def _end_step(self, step: StepState) -> None:
        usage = self.workers.end_step(step.started_at)
        self._step = None
        self.global_step += 1
        self.metrics = {"step": self.global_step} | NO_UPDATE | step.metrics | usage | step.time_metrics()
        # From here on, a failure costs no training: a resumed run does what is missing.
        self._checkpointer.snapshot(self.metrics, hooks_ran=False)
        self._log.write_samples(self.global_step, step.trace)
        self._pacer.fit_to_minutes(self.metrics)
        self._run_stage_hooks()
        self._validate_log_and_save()
        self._progress.show(self.metrics, self._log.scores, self.total_steps, self._pacer.time_left(self.global_step))
        for callback in self.callbacks:
            callback(self, dict(self.metrics))
        if self.global_step != self.total_steps:
            self._signals.raise_if_received()

    def _run_stage_hooks(self) -> None:
        if self.metrics["actor/updates"]:
            for stage in phase_at(self._phases, self.global_step).stages:
                self.metrics |= stage.after_update(dict(self.metrics))
        self._checkpointer.snapshot(self.metrics)

    def _validate_log_and_save(self, must_validate: bool = False) -> None:
        is_due = must_validate or self._pacer.is_validation_due(self.global_step)
        if self._validator and "val/score" not in self.metrics and is_due:
            self._run_validation()
        self._log.log(self.metrics)

        if self._pacer.react_to_validation(self.metrics):
            self._checkpointer.snapshot(self.metrics)  # the method's phase may be a new one
        ends_phase = self.global_step == phase_at(self._phases, self.global_step).last_step
        if ends_phase or self.global_step == self.total_steps or self._checkpointer.is_due(self.metrics):
            self._checkpointer.save()
        self._pacer.store()

    # Validation, saving and resuming

    def _end_early(self) -> None:
        self.run.update_metadata(stopped_at=self.global_step)
        if self._validator and "val/score" not in self.metrics:
            self.validate()

    def _validate_before_training(self) -> None:
        is_untouched = self.global_step == 0 and not self.metrics
        if is_untouched and self._validator and self.config.validation.before_training:
            self._run_validation()
            self._log.log(self.metrics)

    def _run_validation(self) -> Metrics:
        if self._validator is None:
            raise InputError("The run has no validation records. Pass them as val, or set data.val_files.")
        earlier = self.run.scores() if self.config.validates_by_rank else []
        first = self.run.answers(earlier[0]["step"]) if earlier else []
        predictions, scores = self._validator(self._signals.raise_if_received, first)
        answers = [prediction.as_json() for prediction in predictions]
        if "val/score" in scores:
            scores |= self._checkpointer.compare_with_best(answers)
        self._log.write_validation(self.global_step, answers, scores)
        without_scores = {name: value for name, value in self.metrics.items() if not name.startswith("val/")}
        self.metrics = {"step": self.global_step} | without_scores | scores
        self._checkpointer.add_metrics(self.metrics)
        if "val/score" in scores and not self._has_constant_response:
            training = self._prepared.training.examples
            constant = best_constant_response(training, self._validator.data, self._validator.rewards)
            self.run.write_constant_response(constant)
            self._has_constant_response = True
        return scores

    def _export(self) -> None:
        which = export_rule(self.config.trainer.export, self.config.trainer.keep_best)
        if which.isdecimal() and int(which) > self.global_step:
            which = "last"  # until the run has reached that step
        exports_earlier_step = self.run.checkpoints.choose(which) != self.global_step
        export.export(self.run, self.workers, which, self._prepared.files)
        if exports_earlier_step:
            self.workers.load_checkpoint(self.run.checkpoints.path(self.global_step) / TENSORS)

    def _resume(self, checkpoint: CheckpointState) -> None:
        """Load the tensors of a checkpoint, whose controller state `open_run` has restored."""
        self.global_step = checkpoint.step
        self.metrics = dict(checkpoint.metrics)
        self._pacer.fit_to_minutes(self.metrics)
        logger.info("Resuming %s after step %d of %d.", self.run.path, self.global_step, self.total_steps)
        missing_models = self.workers.load_checkpoint(self.run.checkpoints.path(self.global_step) / TENSORS)
        if REFERENCE in missing_models and self.run.metadata.reference_moved:
            self.run.record_changes(self.global_step, [Change.of(ChangeKind.REFERENCE_RESET)])
            self.workers.ema_update(REFERENCE, 0.0)
        self._log.rewind(self.metrics)

        # The checkpoint may predate this step's hooks and validation. Run any that are missing, and log the step again.
        with self._saving_on_error():
            if not checkpoint.hooks_ran:
                phase = phase_at(self._phases, self.global_step)
                phase.context.current = StepState(self.global_step, phase.lr_scale(self.global_step), self.workers)
                self._run_stage_hooks()
            parent = self.run.metadata.parent
            has_new_yardstick = parent is not None and parent.rescored and parent.step == self.global_step
            self._validate_log_and_save(must_validate=has_new_yardstick and self.config.validation.before_training)
            if self.global_step != self.total_steps:
                self._signals.raise_if_received()

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Hold stop signals back inside the block. Whatever ends it early, save the last finished step first."""
        if self._signals.active:  # an outer block does so already
            yield
            return
        try:
            with self._signals.deferred():
                try:
                    yield
                except KeyboardInterrupt:  # the second Ctrl-C
                    self._checkpointer.unsaved = None
                    raise
                except BaseException:
                    self._checkpointer.save_after_error()
                    raise
        except Stopped as stop:
            self._signals.received = None
            self._on_stop_signal(stop)
            raise

    def _on_stop_signal(self, stop: Stopped) -> None:
        """React to a stop signal once the run has saved. The command exits; `orarl.Trainer` overrides this."""

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This trainer is closed. To use one after fit, write: with orarl.Trainer(...) as trainer:")


def train(config: Config, resume: bool = False) -> RunFolder:
    """Train a run to its end."""
    with Trainer(config, resume=resume) as trainer:
        return trainer.fit()
