"""The loop around the step: validate, log, and save. Whatever ends it, its last whole step is saved first."""

import logging
import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.config.trainer import TrainerConfig
from orarl.errors import saving
from orarl.runtime import atomic
from orarl.runtime.process import report_checkpoint
from orarl.trainer import state
from orarl.trainer.logs import samples
from orarl.trainer.logs.alerts import HealthMonitor
from orarl.trainer.logs.trackers import Log
from orarl.trainer.phases import Phases
from orarl.trainer.run import checkpoints
from orarl.trainer.run.fingerprint import RunFingerprint
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.signals import StopRequest
from orarl.trainer.stage import REFERENCE
from orarl.trainer.validation import Validator

logger = logging.getLogger(__name__)


class Snapshot(NamedTuple):
    """The controller's side of a step that is not on disk yet. The tensors stay in the workers."""

    metrics: dict[str, Any]  # validation adds to these later
    states: bytes  # a copy, as the next step changes the sampler and the stages
    versions: list[int]  # while the workers still report these, their tensors are this step's


class Loop:
    """Runs the steps."""

    def __init__(self, phases: Phases, run: RunFolder, identity: RunFingerprint, settings: TrainerConfig) -> None:
        self.phases, self.run, self.identity, self.settings = phases, run, identity, settings
        self.context, self.steps = phases.method.context, phases.method.context.steps
        self.stop = StopRequest()
        self.trackers: Log = lambda metrics, replies: None
        self.watch, self.replies = HealthMonitor(), ""
        self.resumed: dict[str, Any] | None = None
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()

    def restore(self, saved: dict[str, Any]) -> None:
        """Take up the controller's side of a checkpoint. The weights follow in `fit`."""
        self.resumed = saved
        state.restore(self.phases, saved, self.run.checkpoints)

    def fit(self, validate: Validator | None, validate_first: bool, export: Callable[[], None]) -> None:
        done = self._start(validate if validate_first else None)
        bar = tqdm(desc="Training", total=self.steps, initial=done, disable=None)
        with self.stop.listening(), bar, self._saving_at_any_end():
            if self.resumed is not None:  # its end may be owed, and its line is written again either way
                if not self.resumed["settled"]:
                    self.phases.at(done).context.begin(done, self.phases.lr_scale(done))
                    self._settle(self.resumed["metrics"])
                parent = self.run.marker().get("parent", {})
                anew = validate_first and parent.get("rescored") and parent["step"] == done
                self._close_step(self.resumed["metrics"], validate, bool(anew))
            while done < self.steps:
                metrics = {"step": (done := done + 1), **self.phases.train(done)}
                self._remember(metrics, settled=False)
                self._write_samples(done)
                self._settle(metrics)
                self._close_step(metrics, validate)
                self._show(bar, metrics)
            export()

    @contextmanager
    def _saving_at_any_end(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:  # the second Ctrl-C
            raise
        except BaseException:
            try:
                self._save_if_whole()
            except Exception as error:
                logger.error("The last step could not be saved: %s", error)
            if steps := self.run.checkpoints.steps():
                logger.info("Step %d is saved in %s. Run the same command to go on.", steps[-1], self.run.path)
            raise

    def _start(self, validate: Validator | None) -> int:
        """How many steps are done."""
        if self.resumed is not None:
            done = self.resumed["step"]
            logger.info("Resuming %s after step %d of %d.", self.run.path, done, self.steps)
            workers = self.context.workers
            lacking = workers.broadcast("storage.load", self.run.checkpoints.path(done) / checkpoints.TENSORS)[0]
            if REFERENCE in lacking and self.run.marker().get("reference_moved"):
                self.run.record_changes(done, ["the reference is the model of this step, as the parent kept none"])
                workers.broadcast(f"{REFERENCE}.follow", 0.0)
            self.run.rewind(done)
            self.watch = HealthMonitor(history := self.run.history())
            self.watch.findings = HealthMonitor([*history, self.resumed["metrics"]]).findings  # said before the stop
            return done
        self.run.rewind(-1)
        if validate:
            self._log({"step": 0, **self._validate(0, validate)})
        return 0

    def _settle(self, metrics: dict[str, Any]) -> None:
        metrics |= self.phases.at(metrics["step"]).settle(metrics)
        self._remember(metrics)

    def _close_step(self, metrics: dict[str, Any], validate: Validator | None, anyway: bool = False) -> None:
        trainer, number = self.settings, metrics["step"]
        ends_phase = self.phases.ends_at(number)
        if validate and "val/score" not in metrics and (anyway or ends_phase or _due(number, trainer.val_every)):
            scores = self._validate(number, validate)
            for name in [name for name in metrics if name.startswith("val/")]:  # of a try that gave no score
                del metrics[name]
            metrics |= scores
            self._remember(metrics)
        self._log(metrics)
        if trainer.patience and "val/score" in metrics and number < self.steps and self._is_flat():
            self.steps, ends_phase = number, True
            self.run.write_marker(self.run.marker() | {"steps": number})
        overdue = 0 < 60 * trainer.save_minutes < time.monotonic() - self.saved_at
        wanted = _due(number, trainer.save_every) or str(number) == trainer.export.lstrip("0")
        if ends_phase or overdue or wanted or self._is_best(metrics):
            self._save_if_whole()
        if number < self.steps:
            self.stop.check()

    def _log(self, metrics: dict[str, Any]) -> None:
        self.run.log(metrics)
        self.trackers(metrics, self.replies)
        if self.replies:
            logger.info("Replies in step %d:\n%s", metrics["step"], self.replies)
        self.replies = ""
        for finding in self.watch.hear(metrics):
            logger.warning("Step %d: %s", finding.step, finding.text)

    def _is_flat(self) -> bool:
        """Only the method's own steps count, and in a branch only the branch's."""
        start = max(self.context.source.draws.steps_before, self.run.marker().get("parent", {}).get("step", 0))
        best, since = -math.inf, 0
        for row in (row for row in self.run.scores() if row["step"] >= start):
            best, since = (
                (row["val/score"], 0) if row["val/score"] > best + self.settings.min_gain else (best, since + 1)
            )
        if flat := since >= self.settings.patience:
            logger.info(
                "The run ends early: %d validations have not beaten %.3f. Raise trainer.patience to go on.", since, best
            )
        return flat

    def _is_best(self, metrics: dict[str, Any]) -> bool:
        if not self.settings.keep_best or "val/score" not in metrics:
            return False
        best = self.run.checkpoints.best(self.identity.watched)
        return best is None or metrics["val/score"] > best[1]

    def _validate(self, number: int, validate: Validator) -> dict[str, float]:
        predictions, metrics = validate(self.stop.check)
        with saving(path := self.run.samples("val", number)):
            atomic.write_lines(path, (prediction.as_json() for prediction in predictions))
        if "val/score" in metrics:
            logger.info("Step %d: val/score %.3f on %d records.", number, metrics["val/score"], len(predictions))
        else:
            logger.warning("Step %d has no val/score, as the reward failed on some answers.", number)
        return metrics

    def _remember(self, metrics: dict[str, Any], settled: bool = True) -> None:
        """`settled` says that the stages have heard of the step's update."""
        parts, controllers = state.capture(self.phases)
        parts |= {"step": metrics["step"], "settled": settled}
        parts |= self.identity.as_state()
        self.unsaved = Snapshot(
            metrics, pickle.dumps((parts, controllers)), self.context.workers.broadcast("storage.version")
        )

    def _save_if_whole(self) -> None:
        if (snapshot := self.unsaved) is None:
            return
        workers, trainer = self.context.workers, self.settings
        if workers.broadcast("storage.version") != snapshot.versions:
            logger.error(
                "Step %d cannot be saved, as the next had already changed the weights.", snapshot.metrics["step"]
            )
            return
        parts, controllers = pickle.loads(snapshot.states)
        parts["metrics"] = snapshot.metrics
        self.run.checkpoints.save(parts, controllers, lambda folder: workers.broadcast("storage.save", folder))
        self.unsaved, self.saved_at = None, time.monotonic()
        report_checkpoint()
        self.run.checkpoints.prune(trainer.keep_last, trainer.keep_best, trainer.export)

    def _write_samples(self, number: int) -> None:
        trainer = self.settings
        trace = self.phases.at(number).context.trace
        shows = trainer.show_every > 0 and (number - 1) % trainer.show_every == 0
        groups = samples.trace_groups(trace) if shows or trainer.sidecar or _due(number, trainer.samples_every) else []
        self.replies = samples.glimpse(groups[0]) if shows and groups else ""
        if _due(number, trainer.samples_every):
            with saving(path := self.run.samples("train", number)):
                atomic.write_lines(path, groups)
        if trainer.sidecar:
            with saving(path := self.run.path / "rich_completions" / f"train_step_{number:06d}.json"):
                atomic.write_text(path, atomic.to_json(samples.sidecar_table(number, groups)))

    def _show(self, bar: tqdm, metrics: dict[str, Any]) -> None:
        name, key = ("reward", "reward/mean") if "reward/mean" in metrics else ("loss", "actor/loss")
        bar.set_postfix_str(f"{name} {metrics[key]:.3f}", refresh=False)
        bar.update()
        if bar.disable:  # a log file gets a line per step instead
            seconds = metrics["time/step_s"]
            left = tqdm.format_interval(seconds * (self.steps - metrics["step"]))
            logger.info(
                "Step %d/%d: %s %.3f, %.1f s, %s left", metrics["step"], self.steps, name, metrics[key], seconds, left
            )


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
