"""Send each step's metrics to TensorBoard, Weights & Biases or MLflow. A resumed run goes on in the same one."""

import html
import json
import logging
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orarl import plugins
from orarl.batch import Metrics
from orarl.config.trainer import TrainerConfig
from orarl.errors import InputError
from orarl.runtime import atomic
from orarl.runtime.redaction import hide

logger = logging.getLogger(__name__)
Log = Callable[[dict[str, Any], str], None]  # a step's metrics, and any replies to show


class TensorBoard:
    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.id = None
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)  # hides steps that are redone

    def log(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def log_text(self, step: int, text: str) -> None:
        self.writer.add_text("replies", text, step)  # it is indented, so Markdown shows it as it is

    def close(self, failed: bool) -> None:
        self.writer.close()


class Wandb:
    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        import wandb

        self.id = run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        where: dict[str, Any] = {"project": project}
        where |= {
            key: os.environ.get(f"WANDB_{key.upper()}") or ours
            for key, ours in (("name", folder.name), ("dir", str(folder)))
        }
        # It would also send the command line, and the changes in the user's checkout. Either may hold a key.
        private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
        self.run = wandb.init(id=self.id, resume="allow", settings=private, **where)
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # its own counter only grows, and a resume redoes steps

    def log(self, step: int, metrics: Metrics) -> None:
        self.run.log({"step": step, **metrics})

    def log_text(self, step: int, text: str) -> None:
        import wandb

        self.run.log({"step": step, "replies": wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Mlflow:
    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client = MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder / 'mlflow.db'}")
        self.sent: dict[str, int] = {}  # each metric's last step; MLflow would keep a redone step twice
        if run_id is None:
            found = self.client.get_experiment_by_name(project)
            files = None if os.environ.get("MLFLOW_TRACKING_URI") else (folder / "mlflow").absolute().as_uri()
            experiment = found.experiment_id if found else self.client.create_experiment(project, files)
            run_id = self.client.create_run(experiment, run_name=folder.name).info.run_id
            self.client.log_batch(run_id, params=[Param(k, str(v)[:500]) for k, v in settings.items()])
        else:
            self.client.update_run(run_id, status="RUNNING")
            for name in self.client.get_run(run_id).data.metrics:
                self.sent[name] = max(point.step for point in self.client.get_metric_history(run_id, name))
        self.id = run_id

    def log(self, step: int, metrics: Metrics) -> None:
        from mlflow.entities import Metric

        named = {re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")): value for name, value in metrics.items()}
        now = int(time.time() * 1000)
        points = [Metric(name, value, now, step) for name, value in named.items() if step > self.sent.get(name, -1)]
        self.client.log_batch(self.id, metrics=points)

    def log_text(self, step: int, text: str) -> None:
        self.client.log_text(self.id, text, f"replies/step_{step:06d}.txt")

    def close(self, failed: bool) -> None:
        self.client.set_terminated(self.id, "KILLED" if failed else "FINISHED")


TRACKERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}
PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "mlflow": "MLFLOW_EXPERIMENT_NAME"}


@contextmanager
def tracking(trainer: TrainerConfig, settings: Mapping[str, Any], folder: Path, first_step: int) -> Iterator[Log]:
    """A tracker that cannot start is an error. One that fails later is a warning: `metrics.jsonl` has every step."""
    path, failed = folder / "trackers.json", True
    trackers: dict[str, Any] = {}
    # Not the free-form arguments, where keys to services are usually given.
    shown = {key: hide(value, key) for key, value in settings.items() if not isinstance(value, dict)}

    def each(action: Callable[[Any], object]) -> None:
        for name, tracker in trackers.items():
            try:
                action(tracker)
            except Exception as error:
                logger.warning("The tracker %s failed: %s", name, error)

    def log(row: dict[str, Any], text: str) -> None:
        metrics = {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float) and math.isfinite(v)}
        if text and trainer.track_samples:
            each(lambda tracker: hasattr(tracker, "log_text") and tracker.log_text(row["step"], text))
        each(lambda tracker: tracker.log(row["step"], metrics))

    try:
        for reference in dict.fromkeys(trainer.trackers):
            name, kind = plugins.short_name(reference), TRACKERS.get(reference)
            kind = kind or plugins.load(reference, "trainer.trackers")
            try:
                ids = json.loads(path.read_bytes()) if path.exists() else {}
                project = trainer.project or os.environ.get(PROJECT_VARIABLES.get(reference, "")) or "orarl"
                trackers[name] = kind(project, shown, folder, first_step, ids.get(name))
            except Exception as error:
                raise InputError(
                    f"trainer.trackers: {name} cannot start: {error}. Check its login and address, or delete {path} "
                    "to start a new run in it."
                ) from error
            atomic.write_text(path, atomic.to_json(ids | {name: getattr(trackers[name], "id", None)}))
        yield log
        failed = False
    finally:
        each(lambda tracker: tracker.close(failed))
