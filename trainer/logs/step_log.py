"""Report each step: to `metrics.jsonl`, `samples/`, the trackers and the terminal."""

import logging
from collections.abc import Sequence
from typing import Any

from orarl.config.trainer import TrainerConfig
from orarl.errors import saving
from orarl.runtime import atomic
from orarl.trainer.logs import samples
from orarl.trainer.logs.alerts import HealthMonitor
from orarl.trainer.logs.trace import StageOutput
from orarl.trainer.logs.trackers import Log
from orarl.trainer.run.folder import RunFolder

logger = logging.getLogger(__name__)


class StepLog:
    """Writes what a run's steps gave. It changes nothing that training depends on."""

    def __init__(self, run: RunFolder, settings: TrainerConfig, send_to_trackers: Log) -> None:
        self.run = run
        self.settings = settings
        self.send_to_trackers = send_to_trackers
        self.monitor = HealthMonitor()
        self.responses_to_show = ""
        self.scores: list[float] = []  # of the validations so far

    def rewind(self, resumed_metrics: dict[str, Any] | None) -> None:
        """Forget what was logged after the checkpoint with these metrics, and its own line. With None, forget all."""
        if resumed_metrics is None:
            self.run.rewind(-1)
            return
        self.run.rewind(resumed_metrics["step"])
        self.scores = [row["val/score"] for row in self.run.scores()]
        history = self.run.history()
        self.monitor = HealthMonitor(history)
        # The alerts of the resumed step were raised before the run stopped.
        self.monitor.alerts = HealthMonitor([*history, resumed_metrics]).alerts

    def log(self, metrics: dict[str, Any]) -> None:
        """Log a step's metrics."""
        self.run.log(metrics)
        self._announce(metrics)

    def amend(self, metrics: dict[str, Any], added: dict[str, Any]) -> None:
        """Replace the last logged step's line with `metrics`, of which only `added` are new."""
        earlier = [row for row in self.run.history() if row["step"] < metrics["step"]]
        with saving(self.run.metrics_file):
            atomic.write_lines(self.run.metrics_file, [*earlier, metrics])
        self._announce({"step": metrics["step"], **added})

    def _announce(self, metrics: dict[str, Any]) -> None:
        if "val/score" in metrics:
            self.scores.append(metrics["val/score"])
        self.send_to_trackers(metrics, self.responses_to_show)
        if self.responses_to_show:
            logger.info("Responses in step %d:\n%s", metrics["step"], self.responses_to_show)
            self.responses_to_show = ""
        for alert in self.monitor.update(metrics):
            logger.warning("Step %d: %s", alert.step, alert.text)

    def write_samples(self, global_step: int, trace: Sequence[StageOutput]) -> None:
        """Write what happened to each row of a step, as far as the settings ask for it."""
        settings = self.settings
        shows = settings.show_every > 0 and (global_step - 1) % settings.show_every == 0
        writes = settings.samples_every > 0 and global_step % settings.samples_every == 0
        if not (shows or writes or settings.sidecar):
            return
        groups = samples.trace_groups(trace)
        if shows and groups:
            self.responses_to_show = samples.describe_group(groups[0])
        if writes:
            path = self.run.samples("train", global_step)
            with saving(path):
                atomic.write_lines(path, groups)
        if settings.sidecar:
            path = self.run.path / "rich_completions" / f"train_step_{global_step:06d}.json"
            with saving(path):
                atomic.write_text(path, atomic.to_json(samples.sidecar_table(global_step, groups)))

    def write_validation(
        self, global_step: int, predictions: Sequence[dict[str, Any]], metrics: dict[str, Any]
    ) -> None:
        """Write a validation's responses, and print its score."""
        path = self.run.samples("val", global_step)
        with saving(path):
            atomic.write_lines(path, predictions)
        if "val/score" in metrics:
            logger.info("Step %d: val/score %.3f on %d records.", global_step, metrics["val/score"], len(predictions))
        else:
            logger.warning("Step %d has no val/score, as some responses could not be scored.", global_step)
