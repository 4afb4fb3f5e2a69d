"""Each tracker gets every step once, also from a run that is resumed. All of them write to local files here."""

import json
import shutil
from types import SimpleNamespace

import pytest

from orarl.config.trainer import TrainerConfig
from orarl.errors import InputError
from orarl.trainer.logs import trackers
from tests.helpers.runs import series


@pytest.fixture
def train_and_resume(train):
    """Make a run that loses step 3 after it has logged it, and then goes on to step 4."""

    def run(tracker):
        setting = f"trainer.trackers=[{tracker}]"
        first = train(setting, "trainer.save_every=2", "trainer.keep_best=false", folder="run")
        shutil.rmtree(first.checkpoints.path(3))
        return train(setting, "trainer.steps=4", "validation.greedy_only=false", folder="run")

    return run


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    """Keep wandb offline and in the test's folder. Its files are whole only after `teardown`."""
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    yield wandb
    wandb.teardown()


def grad_norms_by_step(run):
    return [(step, pytest.approx(value)) for step, value in enumerate(series(run, "actor/grad_norm"), start=1)]


def test_tensorboard_has_each_step_once(train_and_resume):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train_and_resume("tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("actor/grad_norm")] == grad_norms_by_step(run)


def test_mlflow_has_each_step_once_in_one_run(train_and_resume, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run = train_and_resume("mlflow")
    from mlflow import MlflowClient  # The tracker must import it first, with its telemetry off.

    client = MlflowClient(f"sqlite:///{run.path / 'mlflow.db'}")
    (tracked,) = client.search_runs([client.get_experiment_by_name("orarl").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "actor/grad_norm")
    assert sorted((point.step, point.value) for point in history) == grad_norms_by_step(run)
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["rollout.n"] == "8"
    assert "val/pass_at_8" in tracked.data.metrics


def test_wandb_resumes_under_the_same_id(train_and_resume, offline_wandb):
    run = train_and_resume("wandb")
    offline_wandb.teardown()
    run_id = json.loads((run.path / "trackers.json").read_text())["wandb"]
    files = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    assert b"actor/grad_norm" in files[1].read_bytes()
    assert repr(series(run, "actor/grad_norm")[-1]).encode() in files[1].read_bytes()


def test_wandbs_variables_beat_our_defaults_but_not_a_key_or_a_resumed_id(train, offline_wandb, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    monkeypatch.setenv("WANDB_NAME", "named")
    monkeypatch.setenv("WANDB_RUN_ID", "id1")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    logged_to = []

    def record_destination(self, *_):
        logged_to.append({"project": self.run.project, "name": self.run.name, "id": self.run.id})

    monkeypatch.setattr(trackers.Wandb, "log", record_destination)
    train("trainer.trackers=[wandb]", "trainer.steps=1", folder="run")
    assert logged_to[-1] == {"project": "theirs", "name": "named", "id": "id1"}

    monkeypatch.setenv("WANDB_RUN_ID", "id2")
    train("trainer.trackers=[wandb]", "trainer.steps=2", "trainer.project=ours", folder="run")
    assert logged_to[-1] == {"project": "ours", "name": "named", "id": "id1"}
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2


def test_a_tracker_that_fails_later_costs_no_step(train, monkeypatch, caplog):
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: 1 / 0)
    assert series(train("trainer.trackers=[tensorboard]"), "step") == [0, 1, 2, 3]
    assert "tensorboard failed: division by zero" in caplog.text


def test_a_tracker_that_cannot_start_is_named(train, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    with pytest.raises(InputError, match="trainer.trackers: mlflow"):
        train("trainer.trackers=[mlflow]")


@pytest.mark.parametrize(("settings", "expected"), [({}, []), ({"track_samples": True}, ["a prompt"])])
def test_the_text_of_records_goes_to_a_tracker_only_when_asked(tmp_path, monkeypatch, settings, expected):
    sent = []
    tracker = SimpleNamespace(log=lambda *_: None, close=lambda _: None, log_text=lambda _, text: sent.append(text))
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: tracker)
    with trackers.tracking(TrainerConfig(trackers=["wandb"], **settings), {}, tmp_path, 0) as log:
        log({"step": 1}, "a prompt")
    assert sent == expected
