import json

import pytest

from orarl.trainer.logs.alerts import HealthMonitor
from tests.helpers.runs import ROOT, assert_same_weights, rewards, series

GRPO = "algorithm=grpo", "trainer.steps=16", "trainer.samples_every=0", "data.val_files=null"


def found(run):
    return set(HealthMonitor(run.history()).findings)


@pytest.mark.parametrize(
    ("name", "settings", "said"),
    [
        ("entropy", [rewards("few_cats"), "actor.lr=0.05"], "Entropy is collapsing"),
        ("cut_off", [rewards("cats"), "rollout.max_new_tokens=2", "trainer.steps=8"], "Raise rollout.max_new_tokens"),
        ("no_signal", [rewards("nothing"), "trainer.steps=8"], "Most groups carry no signal"),
        ("shrinking", [rewards("fewest_words"), "actor.lr=0.05"], "Responses shrink to nothing"),
    ],
)
def test_a_run_that_is_built_to_go_wrong_says_so_once(train, caplog, name, settings, said):
    run = train(*GRPO, *settings, folder="run")
    assert name in found(run)
    train(*GRPO, *settings, "trainer.steps=17", folder="run")
    assert caplog.text.count(said) == 1


def test_a_reward_that_validation_does_not_share(train, base, caplog):
    held_out = f"data.val_files=[{{path:{base[3].partition('=')[2]},reward:{ROOT}/tests/user_rewards.py:no_cats}}]"
    run = train(*GRPO, rewards("cats"), held_out, "trainer.val_every=4")
    assert "overfitting" in found(run) and caplog.text.count("The reward rises while validation falls") == 1


def test_the_quickstart_gives_no_finding():
    """The metrics are those of scripts/quickstart.sh, rounded."""
    history = map(json.loads, (ROOT / "tests/fixtures/quickstart_metrics.jsonl").read_text().splitlines())
    assert HealthMonitor(history).findings == {}


def test_replies_are_shown_at_the_first_step_and_then_now_and_again(train, caplog):
    train("trainer.show_every=2")
    assert [line.split()[-1] for line in caplog.text.splitlines() if "Replies in step" in line] == ["1:", "3:"]
    assert caplog.text.count("    best: ") == caplog.text.count("    worst: ") == 2


def test_a_flat_score_ends_the_run_and_more_patience_goes_on(train, caplog):
    settings = "trainer.steps=5", "trainer.val_every=1", "trainer.min_gain=1"
    for _ in range(2):
        run = train(*settings, "trainer.patience=2", folder="run")
        assert series(run, "step") == [0, 1, 2] and run.marker()["steps"] == 2
    assert json.loads((run.path / "model/orarl.json").read_text())["step"] == 2 and "ends early" in caplog.text
    assert_same_weights(train(*settings, "trainer.patience=9", folder="run"), train("trainer.steps=5"))
