"""Send each step's metrics to TensorBoard, Weights & Biases, MLflow or a user's tracker.

Every tracker is a class with the constructor and the methods of `TensorBoard`, of which `log_text` is optional. Its
`id` is stored in `trackers.json` and comes back as `run_id`, so that a resumed run continues the same tracked run.
"""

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
from orarl.redaction import hide
from orarl.runtime import atomic

logger = logging.getLogger(__name__)

Log = Callable[[dict[str, Any], str], None]  # takes a step's metrics, and the text of any responses to show
RESPONSES_TAG = "replies"  # Resumed runs already have their samples under this name.
DEFAULT_PROJECT = "orarl"
MLFLOW_MAX_PARAM_LENGTH = 500


class TensorBoard:
    """Writes event files into the run's `tensorboard/` folder."""

    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.id = None
        # `purge_step` hides the earlier events of the steps that a resumed run repeats.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def log(self, step: int, metrics: Metrics) -> None:
        """Record a step's metrics."""
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def log_text(self, step: int, text: str) -> None:
        """Record a step's sample responses. The text is indented, so Markdown shows it as it is."""
        self.writer.add_text(RESPONSES_TAG, text, step)

    def close(self, failed: bool) -> None:
        """End the tracked run."""
        self.writer.close()


class Wandb:
    """Logs to a run of Weights & Biases."""

    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        import wandb

        self.id = run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        # By default it also sends the command line and the changes in the user's checkout. Either may hold a secret.
        private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False)
        self.run = wandb.init(
            id=self.id,
            resume="allow",
            settings=private,
            project=project,
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or str(folder),
        )
        self.run.config.update(settings, allow_val_change=True)
        # The built-in step counter can only grow, but a resumed run repeats steps.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics) -> None:
        """Record a step's metrics."""
        self.run.log({"step": step, **metrics})

    def log_text(self, step: int, text: str) -> None:
        """Record a step's sample responses."""
        import wandb

        self.run.log({"step": step, RESPONSES_TAG: wandb.Html(f"<pre>{html.escape(text)}</pre>")})

    def close(self, failed: bool) -> None:
        """End the tracked run."""
        self.run.finish(exit_code=int(failed))


class Mlflow:
    """Logs to the server at `MLFLOW_TRACKING_URI`, or else to a database in the run's folder."""

    def __init__(
        self, project: str, settings: dict[str, Any], folder: Path, first_step: int, run_id: str | None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient

        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self.client = MlflowClient(self.server or f"sqlite:///{folder / 'mlflow.db'}")
        # MLflow would keep both values of a step that a resumed run repeats, so such a step is not sent again.
        self.last_sent_steps: dict[str, int] = {}
        if run_id is None:
            self.id = self._create_run(project, settings, folder)
        else:
            self.id = run_id
            self._reopen_run()

    def _create_run(self, project: str, settings: dict[str, Any], folder: Path) -> str:
        from mlflow.entities import Param

        experiment = self.client.get_experiment_by_name(project)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            artifact_location = None if self.server else (folder / "mlflow").absolute().as_uri()
            experiment_id = self.client.create_experiment(project, artifact_location)
        run_id = self.client.create_run(experiment_id, run_name=folder.name).info.run_id
        params = [Param(key, str(value)[:MLFLOW_MAX_PARAM_LENGTH]) for key, value in settings.items()]
        self.client.log_batch(run_id, params=params)
        return run_id

    def _reopen_run(self) -> None:
        self.client.update_run(self.id, status="RUNNING")
        for name in self.client.get_run(self.id).data.metrics:
            history = self.client.get_metric_history(self.id, name)
            self.last_sent_steps[name] = max(point.step for point in history)

    def log(self, step: int, metrics: Metrics) -> None:
        """Record a step's metrics, under names that MLflow accepts."""
        from mlflow.entities import Metric

        renamed = {_mlflow_name(name): value for name, value in metrics.items()}
        timestamp_ms = int(time.time() * 1000)
        points = []
        for name, value in renamed.items():
            if step > self.last_sent_steps.get(name, -1):
                points.append(Metric(name, value, timestamp_ms, step))
        self.client.log_batch(self.id, metrics=points)

    def log_text(self, step: int, text: str) -> None:
        """Record a step's sample responses."""
        self.client.log_text(self.id, text, f"{RESPONSES_TAG}/step_{step:06d}.txt")

    def close(self, failed: bool) -> None:
        """End the tracked run."""
        self.client.set_terminated(self.id, "KILLED" if failed else "FINISHED")


def _mlflow_name(metric: str) -> str:
    return re.sub(r"[^\w./ -]", "_", metric.replace("@", "_at_"))


TRACKERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": Wandb, "mlflow": Mlflow}
PROJECT_VARIABLES = {"wandb": "WANDB_PROJECT", "mlflow": "MLFLOW_EXPERIMENT_NAME"}


class TrackerGroup:
    """A run's trackers. One that fails after its start gives only a warning, as `metrics.jsonl` has every step."""

    def __init__(self, config: TrainerConfig, settings: Mapping[str, Any], folder: Path) -> None:
        self.config = config
        self.folder = folder
        # Mappings are free-form arguments, which is where users put the keys to their services.
        self.settings = {key: hide(value, key) for key, value in settings.items() if not isinstance(value, dict)}
        self.trackers: dict[str, Any] = {}

    def start(self, import_path: str, first_step: int) -> None:
        """Start one tracker, and store its id. Raise `InputError` if it cannot start."""
        name = plugins.short_name(import_path)
        tracker_class = TRACKERS.get(import_path) or plugins.load(import_path, "trainer.trackers")
        ids_file = self.folder / "trackers.json"
        try:
            run_ids = json.loads(ids_file.read_bytes()) if ids_file.exists() else {}
            # These are positional because a user's tracker may give its parameters other names.
            tracker = tracker_class(
                self._project(import_path), self.settings, self.folder, first_step, run_ids.get(name)
            )
        except Exception as error:
            raise InputError(
                f"trainer.trackers: {name} cannot start: {error}. Check its login and address, or delete {ids_file} "
                "to start a new run in it."
            ) from error
        self.trackers[name] = tracker
        run_ids[name] = getattr(tracker, "id", None)
        atomic.write_text(ids_file, atomic.to_json(run_ids))

    def _project(self, import_path: str) -> str:
        if self.config.project:
            return self.config.project
        variable = PROJECT_VARIABLES.get(import_path, "")
        return os.environ.get(variable) or DEFAULT_PROJECT

    def log(self, metrics: dict[str, Any], responses: str) -> None:
        """Send a step's finite numbers to every tracker, and its sample responses if the user allows that."""
        step = metrics["step"]
        numbers = {name: value for name, value in metrics.items() if name != "step" and _is_finite_number(value)}
        for name, tracker in self.trackers.items():
            if responses and self.config.track_samples and hasattr(tracker, "log_text"):
                with _warn_on_failure(name):
                    tracker.log_text(step, responses)
            with _warn_on_failure(name):
                tracker.log(step, numbers)

    def close(self, failed: bool) -> None:
        """End every tracked run."""
        for name, tracker in self.trackers.items():
            with _warn_on_failure(name):
                tracker.close(failed)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@contextmanager
def _warn_on_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("The tracker %s failed: %s", name, error)


@contextmanager
def tracking(trainer: TrainerConfig, settings: Mapping[str, Any], folder: Path, first_step: int) -> Iterator[Log]:
    """Start the trackers of `trainer.trackers`, and yield a function that logs a step to all of them."""
    group = TrackerGroup(trainer, settings, folder)
    failed = True
    try:
        for import_path in dict.fromkeys(trainer.trackers):
            group.start(import_path, first_step)
        yield group.log
        failed = False
    finally:
        group.close(failed)
