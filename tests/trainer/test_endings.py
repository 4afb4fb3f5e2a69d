"""Whatever ends a run, its last whole step is saved, and the same command ends with the unbroken run's weights."""

import errno
import time
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from orarl.errors import RunError
from orarl.runtime import atomic
from orarl.runtime.subprocesses import STOP_SIGNALS
from orarl.trainer import trainer
from orarl.trainer.logs.progress import Progress
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from orarl.trainer.stages import STAGES, UPDATE_STAGES
from orarl.trainer.validation import Validator
from orarl.workers.actor import Actor
from orarl.workers.weights import storage
from tests.helpers.methods import METHODS
from tests.helpers.runs import USER_CODE, assert_same_weights, rewards, series, start_alone, untimed

EVERYTHING = [
    *METHODS["every term"],
    *("actor.mini_batches=1", "maxent.target_entropy=0.8", "maxent.tau_lr=0.5", "rollout.answer_cut=true"),
    *("reference.kl_target=0.01", "reference.kl_horizon=2", "reference.kl_ctl_step_size=0.2"),
    *("trainer.val_every=2", "trainer.keep_best=false", "trainer.sidecar=true", "trainer.steps=4"),
    "teacher.coef=0.5",
]
NOT_IN_USE = ("media", "oracle_fallback", "forced_answer", "listwise", "xdr", "seed", "episode_rows")
IN_USE = [name for name in STAGES | UPDATE_STAGES if name not in NOT_IN_USE]


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    torch.set_num_threads(1)  # as in the tests, whose fixtures come after this one; more threads round differently
    return trainer.train(load_config([*base, *EVERYTHING, f"trainer.output_dir={tmp_path_factory.mktemp('unbroken')}"]))


@pytest.fixture
def fail(train, unbroken, monkeypatch, tmp_path):
    """Raise `error` in the first call of a function for which `when` holds; check what was saved, and resume."""

    def run(owner, name, when, saved, error=ZeroDivisionError, reported=None, settings=EVERYTHING):
        real, raised = getattr(owner, name), []

        def failing(*arguments, **options):
            if not raised and when(*arguments):
                raised.append(True)
                raise error
            return real(*arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(reported or error) as caught:
            patch.setattr(owner, name, failing)
            train(*settings, folder="run")
        assert RunFolder(tmp_path / "run").checkpoints.steps()[-1:] == ([saved] if saved else [])
        resumed, whole = train(*settings, folder="run"), unbroken if settings is EVERYTHING else train(*settings)
        assert untimed(resumed) == untimed(whole)
        assert_same_weights(resumed, whole)
        return str(caught.value)

    return run


def call(number):
    calls = iter(range(1, 1000))
    return lambda *_: next(calls) == number


@pytest.mark.parametrize("name", IN_USE)
def test_in_a_stage(fail, name):
    fail((STAGES | UPDATE_STAGES)[name], "__call__", lambda stage, _: stage.context.step == 4, saved=3)


@pytest.mark.parametrize("name", ["maxent", "kl_loss", "update"])
def test_in_a_stage_that_hears_of_the_update(fail, name):
    fail((STAGES | UPDATE_STAGES)[name], "after_update", lambda stage, _: stage.context.step == 3, saved=3)


@pytest.mark.parametrize("error", [MemoryError, SystemExit])
def test_in_the_backward_pass(fail, error):
    fail(Actor, "_loss", lambda actor, *_: actor.weights.version == 2, saved=2, error=error)


def test_between_two_updates_of_one_step_the_half_done_weights_are_not_saved(fail):
    settings = ["actor.mini_batches=2", "trainer.save_every=2", "trainer.steps=4"]
    fail(Actor, "update", call(8), saved=2, settings=settings)


@pytest.mark.parametrize(("number", "saved"), [(1, None), (2, 2), (3, 4)])
def test_in_a_validation(fail, number, saved):
    fail(Validator, "__call__", call(number), saved)


FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("file", "saved"),
    [("train_step_000003.jsonl", 3), ("train_step_000003.json", 3), ("val_step_000002.jsonl", 2)]
    + [("state.json", 4), ("controller_state.json", 4), ("orarl.json", 4)],
)
def test_in_a_write(fail, file, saved):
    message = fail(
        atomic, "write_text", lambda path, _: path.name == file and "setup" not in path.parts, saved, FULL, RunError
    )
    assert "Cannot save" in message
    assert "No space left" in message


def test_in_writing_the_metrics(fail):
    appends = call(4)
    fail(Path, "open", lambda path, mode="r", *_: mode == "a" and appends(), 3, FULL, RunError)


def test_in_writing_the_tensors(fail):
    fail(storage, "save_tensors", call(1), 4, FULL, RunError)


def test_in_the_export_with_the_message_of_a_checkpoint(fail):
    error = SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")
    message = fail(storage, "export_model", call(1), 4, error, RunError)
    assert "Cannot save" in message
    assert "Free some space" in message


def test_when_the_judge_goes_down(train, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_FAULTS", str(faults := tmp_path / "faults"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="36 of 36 responses.*the judge is down"):
        patch.setattr(Progress, "show", lambda _, metrics, *rest: metrics["step"] == 2 and faults.write_text("*"))
        train(rewards("judge"), folder="run")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [2]
    faults.unlink()
    assert_same_weights(train(rewards("judge"), folder="run"), train(rewards("judge")))


def test_when_refills_run_out(train, tmp_path):
    settings = "algorithm=grpo", "algorithm.dynamic_sampling=true", rewards("rare"), "trainer.steps=8", "actor.lr=1e-3"
    draws = series(whole := train(*settings, "algorithm.max_refills=50"), "refill/draws")
    assert draws.index(max(draws)) > 0
    with pytest.raises(RunError, match="algorithm.max_refills"):
        train(*settings, f"algorithm.max_refills={max(draws) - 2}", folder="run")
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [draws.index(max(draws))]
    assert_same_weights(train(*settings, "algorithm.max_refills=50", folder="run"), whole)


def test_a_kill_costs_no_more_than_the_time_between_saves(train):
    run = train("trainer.save_minutes=1e-9", "trainer.keep_last=9", "trainer.keep_best=false")
    assert run.checkpoints.steps() == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_a_signal_to_the_whole_process_group_while_a_reward_runs_a_program(base, train, tmp_path, number):
    settings = rewards("runs_a_program"), "reward.processes=2", "reward.retries=0", "trainer.steps=6"
    settings += f"algorithm.stages=[advantage,'{USER_CODE}:pause',maxent]", "+algorithm.stage_args.pause.seconds=0.2"
    run, trigger = RunFolder(tmp_path / "run"), tmp_path / "trigger"
    process = start_alone([*base, *settings, f"trainer.output_dir={run.path}"], SIGNAL_TRIGGER=str(trigger))
    while len(run.history()) < 2:
        assert process.poll() is None
        time.sleep(0.01)
    atomic.write_text(trigger, number.name)
    assert process.wait() == 128 + number
    assert 2 <= run.checkpoints.steps()[-1] < 6
    resumed, whole = (train(*settings, "reward.processes=0", folder=name) for name in ("run", "whole"))
    assert untimed(resumed) == untimed(whole)
    assert_same_weights(resumed, whole)
