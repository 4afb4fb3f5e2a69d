import json
import shutil
from types import SimpleNamespace

import pytest

from orarl.config.trainer import TrainerConfig
from orarl.errors import InputError
from orarl.trainer.logs import trackers
from tests.helpers.runs import series


@pytest.fixture
def resumed(train):
    """A run that lost step 3 after it had logged it, and then went on to step 4."""

    def run(tracker):
        first = train(f"trainer.trackers=[{tracker}]", "trainer.save_every=2", "trainer.keep_best=false", folder="run")
        shutil.rmtree(first.checkpoints.path(3))
        return train(f"trainer.trackers=[{tracker}]", "trainer.steps=4", "validation.greedy_only=false", folder="run")

    return run


def expected(run):
    return [(step, pytest.approx(value)) for step, value in enumerate(series(run, "actor/grad_norm"), 1)]


def test_tensorboard(resumed):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = resumed("tensorboard")
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("actor/grad_norm")] == expected(run)


def test_mlflow_on_a_local_store(resumed, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run = resumed("mlflow")
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run.path / 'mlflow.db'}")
    (tracked,) = client.search_runs([client.get_experiment_by_name("orarl").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "actor/grad_norm")
    assert sorted((point.step, point.value) for point in history) == expected(run)
    assert tracked.info.status == "FINISHED" and tracked.data.params["rollout.n"] == "8"
    assert "val/pass_at_8" in tracked.data.metrics


def test_wandb_offline(resumed, monkeypatch, tmp_path):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        run = resumed("wandb")
    finally:
        wandb.teardown()
    files = sorted(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert [file.name for file in files] == [
        f"run-{json.loads((run.path / 'trackers.json').read_text())['wandb']}.wandb"
    ] * 2
    assert b"actor/grad_norm" in files[1].read_bytes()
    assert repr(series(run, "actor/grad_norm")[-1]).encode() in files[1].read_bytes()


def test_wandbs_variables_beat_our_defaults_but_not_a_key_or_a_resumed_id(train, monkeypatch, tmp_path):
    import wandb

    given = {"PROJECT": "theirs", "NAME": "named", "RUN_ID": "id1", "DIR": tmp_path, "MODE": "offline"}
    given |= {"ERROR_REPORTING": "false"} | {f"{name}_DIR": tmp_path for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    seen = []
    monkeypatch.setattr(
        trackers.Wandb, "log", lambda self, *_: seen.append((self.run.project, self.run.name, self.run.id))
    )
    try:
        train("trainer.trackers=[wandb]", "trainer.steps=1", folder="run")
        monkeypatch.setenv("WANDB_RUN_ID", "id2")
        train("trainer.trackers=[wandb]", "trainer.steps=2", "trainer.project=ours", folder="run")
    finally:
        wandb.teardown()
    assert (seen[0], seen[-1]) == (("theirs", "named", "id1"), ("ours", "named", "id1"))
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2


def test_one_that_fails_later_costs_no_step_and_one_that_cannot_start_is_named(train, monkeypatch, caplog):
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: 1 / 0)
    assert series(train("trainer.trackers=[tensorboard]"), "step") == [0, 1, 2, 3]
    assert "The tracker tensorboard failed" in caplog.text
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    with pytest.raises(InputError, match="mlflow cannot start"):
        train("trainer.trackers=[mlflow]")


@pytest.mark.parametrize("asked", [False, True])
def test_the_text_of_records_goes_to_a_tracker_only_when_asked(tmp_path, monkeypatch, asked):
    sent = []
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: tracker)
    tracker = SimpleNamespace(log=lambda *_: None, close=lambda _: None, log_text=lambda _, text: sent.append(text))
    settings = TrainerConfig(trackers=["wandb"], **({"track_samples": True} if asked else {}))
    with trackers.tracking(settings, {}, tmp_path, 0) as log:
        log({"step": 1}, "a prompt")
    assert sent == (["a prompt"] if asked else [])
