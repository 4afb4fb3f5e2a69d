"""The loop around the step: validate, log, save, stop when asked, and export."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from orarl import atomic, serving
from orarl.errors import InputError, Stopped
from orarl.trainer import checkpoints, samples
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.schedule import lr_scale
from orarl.trainer.signals import StopRequest
from orarl.trainer.stages.reweight import MaxEnt
from orarl.trainer.step import Step
from orarl.trainer.trackers import Log
from orarl.trainer.validation import Validator, validation_tokens

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, step: Step, run: RunFolder, identity: dict[str, Any]) -> None:
        self.step, self.run, self.steps, self.identity = step, run, step.context.steps, identity
        self.context, self.config = step.context, step.context.config
        self.controllers = [stage for stage in step.stages if isinstance(stage, MaxEnt)]
        self.stop = StopRequest()
        self.trackers: Log = lambda metrics: None
        self.resumed: dict[str, Any] | None = None

    def restore(self, state: dict[str, Any]) -> None:
        """Take up the controller's side of a checkpoint. The weights follow in `fit`."""
        self.resumed = state
        self.context.sampler.load_state_dict(state["draws"])
        self.context.overlap.load_state_dict(state["sampled_ahead"])
        for stage in self.step.stages:
            if stage.name in state["stages"]:
                stage.load_state_dict(state["stages"][stage.name])
        try:
            for stage in self.controllers:
                if (saved := self.run.checkpoints.controllers(state["step"])) is not None:
                    stage.load_state_dict(saved)
        except (ValueError, TypeError) as error:
            path = self.run.checkpoints.path(state["step"]) / checkpoints.CONTROLLERS
            raise InputError(f"{path} is corrupt ({error}). Delete it to take tau and beta from the config.") from error

    def fit(self, validate: Validator | None) -> None:
        done = self._start(validate)
        with self.stop.listening(), tqdm(desc="Training", total=self.steps, initial=done, disable=None) as bar:
            if self.resumed is not None:  # its validation may be owed, and its line is written again either way
                self._close_step(self.resumed["metrics"], validate)
            for number in range(done + 1, self.steps + 1):
                metrics = {"step": number, **self.step(number, lr_scale(self.config.actor, number, self.steps))}
                self._write_samples(number)
                self._close_step(metrics, validate)
                self._show(bar, metrics)
            self._export()

    def _start(self, validate: Validator | None) -> int:
        """How many steps are done."""
        if self.resumed is not None:
            done = self.resumed["step"]
            logger.info("Resuming %s after step %d of %d.", self.run.path, done, self.steps)
            self.context.workers.broadcast("load", self.run.checkpoints.path(done) / checkpoints.TENSORS)
            self.run.rewind(done)
            return done
        self.run.rewind(-1)
        if validate and self.config.validation.before_training:
            self._log({"step": 0, **self._validate(0, validate, lambda: None)})
        return 0

    def _close_step(self, metrics: dict[str, Any], validate: Validator | None) -> None:
        trainer, number = self.config.trainer, metrics["step"]
        last = number >= self.steps
        try:
            if validate and "val/score" not in metrics and (last or _due(number, trainer.val_every)):
                metrics |= self._validate(number, validate, self.stop.check)
            self._log(metrics)
            if not last:
                self.stop.check()
        except Stopped:
            self._save(metrics)
            logger.info("Saved step %d in %s. Run the same command to go on.", number, self.run.path)
            raise
        except Exception:
            if last or _due(number, trainer.save_every):  # a validation that fails must not cost the training
                self._save(metrics)
            raise
        if last or _due(number, trainer.save_every) or self._is_best(metrics):
            self._save(metrics)

    def _log(self, metrics: dict[str, Any]) -> None:
        self.run.log(metrics)
        self.trackers(metrics)

    def _is_best(self, metrics: dict[str, Any]) -> bool:
        if not self.config.trainer.keep_best or "val/score" not in metrics:
            return False
        best = self.run.checkpoints.best()
        return best is None or metrics["val/score"] > best[1]

    def _validate(self, number: int, validate: Validator, between_batches: Callable[[], None]) -> dict[str, float]:
        predictions, metrics = validate(between_batches)
        atomic.write_lines(self.run.samples("val", number), (prediction.as_json() for prediction in predictions))
        logger.info("Step %d: val/score %.3f on %d rows.", number, metrics["val/score"], len(predictions))
        return metrics

    def _save(self, metrics: dict[str, Any]) -> None:
        state = {
            "step": metrics["step"],
            "metrics": metrics,
            "identity": self.identity,
            "draws": self.context.sampler.state_dict(),
            "sampled_ahead": self.context.overlap.state_dict(),
            "stages": {s.name: s.state_dict() for s in self.step.stages if s not in self.controllers},
        }
        controllers = self.controllers[0].state_dict() if self.controllers else {}
        self.run.checkpoints.save(state, controllers, lambda folder: self.context.workers.broadcast("save", folder))
        self.run.checkpoints.prune(self.config.trainer.keep_last, self.config.trainer.keep_best)

    def _write_samples(self, number: int) -> None:
        trainer = self.config.trainer
        groups = (
            samples.trace_groups(self.context.trace) if trainer.sidecar or _due(number, trainer.samples_every) else []
        )
        if _due(number, trainer.samples_every):
            atomic.write_lines(self.run.samples("train", number), groups)
        if trainer.sidecar:
            path = self.run.path / "rich_completions" / f"train_step_{number:06d}.json"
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

    def _export(self) -> None:
        store, config = self.run.checkpoints, self.config
        step = store.choose(config.trainer.export)
        if step != store.steps()[-1]:
            self.context.workers.broadcast("load", store.path(step) / checkpoints.TENSORS)
        with (
            atomic.new_folder(self.run.path / "model") as model,
            atomic.new_folder(self.run.path / "adapter") as adapter,
        ):
            self.context.workers.broadcast("export", model, adapter)
            settings = {
                "format": serving.FORMAT,
                "step": step,
                "max_new_tokens": validation_tokens(config),
                "chat_template_kwargs": config.data.template_kwargs,
                "media": asdict(config.media_limits(validation=True)) if self.context.files.family else None,
            }
            atomic.write_text(model / serving.SETTINGS, atomic.to_json(settings, indent=1))
            if config.data.format_prompt is not None:
                shutil.copyfile(config.data.format_prompt, model / serving.TEMPLATE)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
