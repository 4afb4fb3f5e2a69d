"""A run says when it goes wrong, shows some responses, and ends when its score is flat."""

import json

import pytest

from orarl.trainer.logs.alerts import WINDOW, HealthMonitor
from tests.helpers.runs import ROOT, assert_same_weights, rewards, series

GRPO = ("algorithm=grpo", "trainer.steps=16", "trainer.samples_every=0", "data.val_files=null")


def alerts_of(run):
    return HealthMonitor(run.history()).alerts


@pytest.mark.parametrize(
    ("name", "settings", "advised_key"),
    [
        ("entropy", [rewards("few_cats"), "actor.lr=0.05"], "entropy.loss_coef"),
        ("cut_off", [rewards("cats"), "rollout.max_new_tokens=2", "trainer.steps=8"], "rollout.max_new_tokens"),
        ("no_signal", [rewards("nothing"), "trainer.steps=8"], "rollout.n"),
        ("shrinking", [rewards("fewest_words"), "actor.lr=0.05"], "reward.function"),
    ],
)
def test_a_run_that_is_built_to_go_wrong_says_so_once_even_if_resumed(train, caplog, name, settings, advised_key):
    alert = alerts_of(train(*GRPO, *settings, folder="run"))[name]
    assert advised_key in alert.text
    train(*GRPO, *settings, "trainer.steps=17", folder="run")
    symptom, _, _ = alert.text.partition(":")
    assert caplog.text.count(symptom) == 1


def test_a_reward_that_validation_does_not_share_is_reported_as_overfitting(train, base, caplog):
    val_file = dict(setting.split("=") for setting in base)["data.val_files"]
    opposite_reward = f"{ROOT}/tests/user_rewards.py:no_cats"
    val_source = f"data.val_files=[{{path:{val_file},reward:{opposite_reward}}}]"
    run = train(*GRPO, rewards("cats"), val_source, "trainer.val_every=4")
    symptom, _, _ = alerts_of(run)["overfitting"].text.partition(":")
    assert caplog.text.count(symptom) == 1


def test_the_quickstart_raises_no_alert():
    lines = (ROOT / "tests/fixtures/quickstart_metrics.jsonl").read_text().splitlines()  # Its metrics, rounded.
    assert HealthMonitor(map(json.loads, lines)).alerts == {}


def test_a_run_with_one_sample_per_prompt_gets_no_alert_about_flat_groups():
    history = [{"step": step, "reward/mean": 0.1, "reward/max": 1.0} for step in range(1, WINDOW + 1)]
    assert HealthMonitor(history).alerts == {}


def test_responses_are_shown_at_the_first_step_and_then_at_intervals(train, caplog):
    train("trainer.show_every=2")
    shown = [message for message in caplog.messages if "    best: " in message]
    assert [message.splitlines()[0].split()[-1] for message in shown] == ["1:", "3:"]
    assert caplog.text.count("    worst: ") == 2


def test_a_flat_score_ends_the_run_and_more_patience_resumes_it(train, caplog):
    settings = ["trainer.steps=5", "trainer.val_every=1", "trainer.min_gain=1"]
    for _ in range(2):  # The same command does not train on.
        run = train(*settings, "trainer.patience=2", folder="run")
        assert series(run, "step") == [0, 1, 2]
        assert run.metadata.steps == 2
    assert json.loads((run.path / "model/orarl.json").read_text())["step"] == 2
    assert "trainer.patience" in caplog.text
    assert_same_weights(train(*settings, "trainer.patience=9", folder="run"), train("trainer.steps=5"))
