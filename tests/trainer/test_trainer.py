"""`orarl.Trainer`: a user's own loop, and callbacks."""

import gc
import os
import random
import runpy
import signal
import sys

import pytest
import torch

import orarl
from orarl import InputError
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import ROOT, assert_same_weights, groups, series, untimed, weights

RECORDS = tiny.rows()
CHUNKS = [RECORDS[0:4], RECORDS[4:8], RECORDS[8:12]]
SETTINGS = {"rollout.max_new_tokens": 6, "reward.processes": 0, "actor.lr": 1e-2, "data.shuffle": False}


@pytest.fixture
def make(model_dir, tmp_path):
    """Return a function that makes a trainer in a named folder. Its run is one epoch, of three steps."""

    def make(folder, settings=(), **arguments):
        arguments = {"train": RECORDS, "val": tiny.rows(7)} | arguments
        arguments.setdefault("algorithm", "orarl")
        return orarl.Trainer(model_dir, output_dir=tmp_path / folder, settings=SETTINGS | dict(settings), **arguments)

    return make


def folder_of(run):
    return RunFolder(run.path)


def take_step(trainer, records=None):
    batch = trainer.rollout(records)
    batch = trainer.score(batch)
    batch = trainer.advantages(batch)
    return trainer.update(batch)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("orarl", {}),
        ("sft", {}),
        ("distill", {}),
        ("grpo", {"trainer.sft_steps": 1, "trainer.steps": 3, "sampler": "shuffle", "reference.kl_loss_coef": 0.1}),
    ],
)
def test_a_loop_over_records_equals_fit(make, algorithm, settings):
    fitted = folder_of(make("fit", settings, algorithm=algorithm).fit())
    chunks = [CHUNKS[0], *CHUNKS[:2]] if "trainer.sft_steps" in settings else CHUNKS  # each phase starts an epoch
    with make("loop", settings, algorithm=algorithm) as trainer:
        for chunk in chunks:
            take_step(trainer, chunk)
        trainer.save()
    assert_same_weights(trainer.run, fitted)
    assert untimed(trainer.run) == untimed(fitted)


def test_a_loop_that_lets_the_sampler_draw_equals_fit_under_dynamic_sampling(make):
    settings = {"data.shuffle": True, "algorithm.allow_short_batch": True}
    fitted = folder_of(make("fit", settings, algorithm="dapo").fit())
    with make("loop", settings, algorithm="dapo") as trainer:
        while not trainer.should_stop:
            take_step(trainer)
        trainer.save()
    assert_same_weights(trainer.run, fitted)
    assert groups(trainer.run) == groups(fitted)


def test_the_example_of_a_whole_loop_trains_and_exports(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_loop.py", str(model_dir), "2"])
    runpy.run_path(str(ROOT / "examples" / "own_loop.py"), run_name="__main__")
    run = RunFolder(tmp_path / "runs" / "own_loop")
    assert series(run, "step") == [0, 1, 2]
    assert (run.path / "model" / "config.json").is_file()


def test_each_call_adds_its_columns(make):
    with make("run") as trainer:
        batch = trainer.rollout(CHUNKS[0])
        assert len(batch) == 4 * 9
        assert "token_level_rewards" not in batch.batch
        batch = trainer.score(batch)
        assert "token_level_rewards" in batch.batch
        assert "advantages" not in batch.batch
        batch = trainer.advantages(batch)
        assert len(batch) == 4 * 4
        assert trainer.global_step == 0
        metrics = trainer.update(batch)
        assert trainer.global_step == 1
    assert metrics == trainer.run.history()[-1]


@pytest.mark.parametrize("per_token", [False, True])
def test_advantages_written_by_hand_train_as_the_estimator_does(make, per_token):
    settings = {"algorithm.scale_rewards": False, "trainer.steps": 1}
    fitted = folder_of(make("fit", settings, algorithm="grpo").fit())
    with make("loop", settings, algorithm="grpo") as trainer, torch.no_grad():
        batch = trainer.score(trainer.rollout())
        rewards = batch.batch["token_level_rewards"].sum(1).view(4, 8)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        batch.batch["advantages"] = advantages[:, None] * batch.batch["response_mask"] if per_token else advantages
        trainer.update(batch)
        trainer.save()
    assert series(trainer.run, "actor/grad_norm") == pytest.approx(series(fitted, "actor/grad_norm"))
    assert series(fitted, "actor/grad_norm")[0] > 0


def test_advantages_of_another_shape_are_refused(make):
    with make("run", algorithm="grpo") as trainer, pytest.raises(InputError, match=r"advantages.*\[32, 2, 2\]"):
        batch = trainer.rollout()
        batch.batch["advantages"] = torch.ones(32, 2, 2)
        trainer.update(batch)


def test_a_batch_that_was_sampled_before_the_last_update_is_refused(make):
    with make("run") as trainer:
        batch = trainer.advantages(trainer.score(trainer.rollout()))
        trainer.update(batch)
        with pytest.raises(InputError, match="step 1.*actor.passes"):
            trainer.update(batch)


def test_records_that_the_training_set_lacks_get_prompts_and_oracles(make):
    with make("run") as trainer:
        batch = trainer.rollout([RECORDS[0] | {"prompt": "say red green cat dog", "answer": "cat dog"}])
    assert batch.non_tensor_batch["response_text"][-1] == "cat dog"
    assert batch.non_tensor_batch["is_oracle_row"].tolist() == [False] * 8 + [True]


def test_a_record_that_does_not_fit_is_named_and_costs_nothing(make):
    with make("run") as trainer:
        with pytest.raises(InputError, match="records row 2"):
            trainer.rollout([RECORDS[0], {"text": "say red"}])
        assert take_step(trainer, CHUNKS[0])["step"] == 1


def test_a_loop_may_go_past_the_planned_steps_and_be_resumed_there(make):
    with make("whole") as whole:
        for chunk in CHUNKS * 2:
            take_step(whole, chunk)
        whole.save()
    with make("parts") as first:
        for chunk in (CHUNKS * 2)[:4]:
            take_step(first, chunk)
    with make("parts") as second:
        assert second.global_step == 4
        for chunk in (CHUNKS * 2)[4:]:
            take_step(second, chunk)
        second.save()
    assert_same_weights(second.run, whole.run)


def test_a_step_whose_rate_has_decayed_to_zero_is_refused(make):
    with make("run", {"actor.lr_schedule": "linear", "trainer.steps": 1}) as trainer:
        trainer.step()
        with pytest.raises(InputError, match="actor.lr_schedule=linear.*trainer.steps"):
            trainer.step()


def test_validate_logs_its_scores_with_the_last_step(make):
    with make("run", {"trainer.save_every": 1}) as trainer:
        trainer.step()
        scores = trainer.validate()
    assert series(trainer.run, "step") == [0, 1]
    assert orarl.Run(trainer.run.path).score == scores["val/score"]
    with make("run") as resumed:
        assert resumed.metrics["val/score"] == scores["val/score"]


def test_validate_before_any_step_is_the_validation_before_training(make):
    with make("run") as trainer:
        trainer.validate()
        trainer.step()
    assert series(trainer.run, "step") == [0, 1]


def test_validate_without_records_names_the_argument(make):
    with make("run", val=None) as trainer, pytest.raises(InputError, match="data.val_files"):
        trainer.validate()


def test_exporting_an_earlier_step_does_not_change_the_training(make):
    fitted = folder_of(make("fit").fit())
    with make("loop", {"trainer.export": "1"}) as trainer:
        for _ in range(3):
            trainer.step()
            trainer.save()
    assert untimed(trainer.run) == untimed(fitted)
    assert any(not torch.equal(tensor, weights(fitted)[name]) for name, tensor in weights(trainer.run).items())


def test_an_error_in_the_users_loop_saves_the_last_finished_step(make):
    with pytest.raises(ZeroDivisionError), make("run") as trainer:
        trainer.step()
        trainer.rollout()
        raise ZeroDivisionError
    assert trainer.run.checkpoints.steps() == [1]
    assert_same_weights(folder_of(make("run").fit()), folder_of(make("whole").fit()))


def test_callbacks_get_each_steps_metrics(make):
    seen = []
    run = make("run", callbacks=[lambda trainer, metrics: seen.append((trainer.global_step, metrics))]).fit()
    assert seen == list(enumerate(run.metrics))[1:]


def test_a_callback_stops_the_run_which_is_scored_and_saved_and_then_resumes(make):
    def stop_after_two(trainer, metrics):
        if metrics["step"] == 2:
            trainer.stop()

    stopped = make("run", callbacks=[stop_after_two]).fit()
    assert stopped.metrics[-1]["step"] == 2
    assert "val/score" in stopped.metrics[-1]
    assert_same_weights(folder_of(stopped), folder_of(make("short", {"trainer.steps": 2}).fit()))
    resumed = make("run", callbacks=[stop_after_two]).fit()
    assert_same_weights(folder_of(resumed), folder_of(make("whole").fit()))


def test_ctrl_c_in_a_step_saves_and_the_loop_can_go_on(make):
    def press_ctrl_c(trainer, metrics):
        if metrics["step"] == 1:
            os.kill(os.getpid(), signal.SIGINT)

    with make("run", callbacks=[press_ctrl_c]) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.step()
        assert trainer.run.checkpoints.steps() == [1]
        assert trainer.step()["step"] == 2


def test_fit_outside_a_with_block_closes_the_trainer(make):
    trainer = make("run")
    trainer.fit()
    with pytest.raises(InputError, match="with orarl.Trainer"):
        trainer.validate()


def test_a_trainer_that_is_dropped_releases_its_folder(make):
    make("run")
    gc.collect()
    assert make("run").fit().metrics[-1]["step"] == 3


def test_random_numbers_that_the_loop_drew_do_not_come_again(make):
    with make("run"):
        inside = random.random(), torch.rand(1).item()
    assert random.random() != inside[0]
    assert torch.rand(1).item() != inside[1]
