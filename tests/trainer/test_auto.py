"""`algorithm=auto` chooses its batch and the length of its phases, and the step to export."""

import itertools
import json
import shutil

import pytest
from omegaconf import OmegaConf

import orarl
from orarl.trainer.logs.verdict import judge_run
from orarl.trainer.run.best import latest_tie_position
from orarl.trainer.run.folder import scores_of
from orarl.trainer.run.settings import load_config
from orarl.trainer.schedule import default_batch
from orarl.trainer.trainer import Trainer
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, rewards, series, untimed
from tests.helpers.stored_runs import FORMAT_2

# 8 records give an epoch of 2 steps. So SFT takes at least 16 steps, and at most 48.
RISES_IN_BOTH = {0: 0.0, 4: 0.5, 24: 0.7}
RUINED_BY_RL = {0: 0.0, 4: 0.8, 17: 0.0}


@pytest.fixture
def auto(model_dir, tmp_path, monkeypatch):
    """Run the default method, whose validations get scores from a script: each from its step on."""
    # No label repeats, so there is no constant response for the script to score.
    rows = [row | {"is_validation": False, "answer": word} for row, word in zip(tiny.rows(8), tiny.WORDS, strict=False)]
    train_file = tiny.write_jsonl(tmp_path / "train.jsonl", rows)
    val_rows = [row | {"is_validation": True, "position": position} for position, row in enumerate(tiny.rows(7))]
    val_file = tiny.write_jsonl(tmp_path / "val.jsonl", val_rows)

    def run(scores, *overrides, folder="run", stop_at=None):
        monkeypatch.setenv("SCRIPTED_RUN", str(tmp_path / folder))
        monkeypatch.setenv("SCRIPTED_SCORES", json.dumps(scores))
        settings = [f"model.path={model_dir}", "model.dtype=float32", "reward.processes=0", rewards("scripted")]
        settings += [f"data.train_files={train_file}", f"data.val_files={val_file}", "rollout.max_new_tokens=6"]
        settings += ["rollout.n=2", "trainer.val_every=4", f"trainer.output_dir={tmp_path / folder}", *overrides]
        callbacks = [lambda trainer, metrics: metrics["step"] == stop_at and trainer.stop()]
        with Trainer(load_config(settings), callbacks=callbacks) as trainer:
            return trainer.fit()

    return run


def rl_steps(run):
    return [row["step"] for row in run.history() if "reward/mean" in row]


def test_each_phase_ends_once_validation_has_levelled_off(auto):
    run = auto(RISES_IN_BOTH)
    assert rl_steps(run) == list(range(17, 37))  # the gain at step 24, and three validations without one
    assert run.exported_step() == 36  # of equal scores, the later
    summary = orarl.Run(run.path).summary()
    assert "It was 0.500 after SFT, at step 16, and 0.700 after RL, at step 36." in summary
    assert "It learned" in summary


def test_supervised_steps_go_on_while_they_help_and_while_nothing_has_been_learned(auto):
    assert rl_steps(auto({0: 0.0, 4: 0.2, 12: 0.4, 20: 0.6}))[0] == 33
    assert rl_steps(auto({0: 0.0}, folder="flat"))[0] == 49


def test_supervised_steps_end_once_the_labels_are_memorised(auto, monkeypatch):
    monkeypatch.setattr("orarl.trainer.pacing.MEMORISED_LOSS", 100)
    assert rl_steps(auto({0: 0.0, 4: 0.2, 12: 0.4, 20: 0.6}))[0] == 17


def test_the_summary_does_not_credit_rl_with_what_sft_had_reached_and_lost(auto):
    run = auto({0: 0.0, 4: 0.6, 12: 0.4, 24: 0.7})
    assert "At its best step, SFT scored 0.600." in orarl.Run(run.path).summary()


def test_where_rl_ruins_the_model_the_export_is_from_sft_and_the_run_says_so(auto):
    run = auto(RUINED_BY_RL)
    assert run.history()[-1]["step"] == 28
    assert run.exported_step() == 16
    assert orarl.Run(run.path).score == pytest.approx(0.8)
    summary = orarl.Run(run.path).summary()
    assert "0.000 before training, 0.800 after step 16" in summary
    assert "RL lost ground, so the model is from SFT." in summary
    assert_same_weights(run, auto(RUINED_BY_RL, folder="stopped", stop_at=16))


def right(count):
    return [1] * count + [0] * (7 - count)


@pytest.mark.parametrize(
    ("scores", "exported", "best"),
    [
        ({0: 0, 4: right(6), 8: right(5)}, 28, 4),  # a lead of one record is luck
        ({0: 0, 4: right(6), 8: right(2)}, 4, 4),
        ({0: 0, 4: right(6), 8: right(5), 17: 0}, 16, 4),  # neither the lucky step, nor the ruined one
        ({0: 0, 4: right(7), 8: right(6), 17: right(5), 21: right(4)}, 16, 4),  # small losses add up
    ],
)
def test_the_export_is_the_latest_step_that_the_best_does_not_clearly_beat(auto, scores, exported, best):
    run = auto(scores, "trainer.steps=28", "trainer.keep_last=1")
    assert run.exported_step() == exported
    assert run.checkpoints.steps() == sorted({best, exported, 28})
    assert (f"Step {best} scored" in orarl.Run(run.path).summary()) == (exported != best)

    steps = [row["step"] for row in run.scores()[1:]]
    scores_by_step = [scores_of(run.answers(step)) for step in steps]
    assert steps[latest_tie_position(scores_by_step, range(7))] == exported  # the rule that is cross-validated
    assert auto(scores, "trainer.steps=28", "trainer.export=best").exported_step() == best


def test_a_run_that_keeps_no_best_step_is_judged_by_its_last(auto):
    run = auto(RUINED_BY_RL, "trainer.keep_best=false")
    verdict = judge_run(run)
    assert (run.exported_step(), verdict.choices, verdict.score) == (28, 1, 0)


def test_a_branch_takes_neither_its_verdict_nor_its_margins_from_a_step_that_only_its_parent_has(auto, tmp_path):
    scores = {0: 0, 4: right(6), 8: right(1)}
    parent = auto(scores, stop_at=8)
    branch = auto(scores, f"trainer.start_from={parent.path}:8", "trainer.steps=12", folder="branch")
    verdict = judge_run(branch)
    assert (verdict.step, verdict.choices, verdict.score) == (12, 2, pytest.approx(1 / 7))
    assert parent.scores()[-1]["val/tie_margin"] > 0
    assert branch.scores()[-1]["val/tie_margin"] == 0  # to step 8, whose scores are the same


@pytest.mark.parametrize("stop_at", [12, 16, 20])
def test_a_resumed_run_ends_its_phases_as_the_unbroken_one(auto, stop_at):
    auto(RISES_IN_BOTH, stop_at=stop_at)
    resumed = auto(RISES_IN_BOTH)
    unbroken = auto(RISES_IN_BOTH, folder="unbroken")
    assert untimed(resumed) == untimed(unbroken)
    assert_same_weights(resumed, unbroken)
    assert untimed(auto(RISES_IN_BOTH)) == untimed(unbroken)  # once finished, it trains no further


def test_a_set_length_is_kept(auto):
    assert rl_steps(auto(RUINED_BY_RL, "trainer.steps=40")) == list(range(17, 41))
    assert rl_steps(auto(RUINED_BY_RL, "trainer.epochs=3", folder="epochs")) == list(range(17, 23))


def test_a_branch_after_the_end_of_sft_does_not_return_to_it(auto, tmp_path):
    auto(RISES_IN_BOTH, stop_at=20)
    branch = auto(RISES_IN_BOTH, f"trainer.start_from={tmp_path / 'run'}", "trainer.steps=23", folder="branch")
    assert rl_steps(branch) == list(range(17, 24))


@pytest.mark.parametrize(("algorithm", "last_step", "first_rl_step"), [("auto", 30, 13), ("grpo", 30, 1)])
def test_minutes_are_a_budget_of_training_time(auto, monkeypatch, algorithm, last_step, first_rl_step):
    monkeypatch.setattr("orarl.trainer.stage.StepState.time_metrics", lambda self: {"time/step_s": 2.0})
    scores = {0: 0.0, 4: 0.5, 16: 0.6, 24: 0.7}
    auto(scores, f"algorithm={algorithm}", "trainer.minutes=1", stop_at=8)
    run = auto(scores, f"algorithm={algorithm}", "trainer.minutes=1")
    assert rl_steps(run) == list(range(first_rl_step, last_step + 1))
    assert run.metadata.steps == run.exported_step() == last_step
    if algorithm == "auto":
        assert series(run, "actor/lr")[-1] < max(series(run, "actor/lr")[12:]) / 4


def test_rl_takes_all_of_a_budget_although_its_score_is_level(auto, monkeypatch):
    monkeypatch.setattr("orarl.trainer.stage.StepState.time_metrics", lambda self: {"time/step_s": 2.0})
    assert rl_steps(auto({0: 0.0, 4: 0.5}, "trainer.minutes=1")) == list(range(13, 31))


@pytest.mark.parametrize(("prompts", "copies", "expected"), [(8, 16, 3e-5), (128, 1, 6e-5)])
def test_sfts_rate_follows_the_number_of_different_prompts(auto, tmp_path, prompts, copies, expected):
    texts = map(" ".join, itertools.islice(itertools.product(tiny.WORDS, repeat=3), prompts))
    rows = [{"prompt": text, "answer": "red", "is_validation": False} for text in texts] * copies
    settings = f"data.train_files={tiny.write_jsonl(tmp_path / 'many.jsonl', rows)}", "data.val_files=[]"
    run = auto({0: 0.0}, *settings, "data.val_share=0", "trainer.val_every=null", "trainer.steps=1")
    assert series(run, "actor/lr") == [expected]


def test_by_default_validation_takes_a_tenth_of_the_tokens(auto):
    run = auto({0: 0.0}, "trainer.val_every=null", "algorithm=grpo", "trainer.steps=25")
    assert [row["step"] for row in run.scores()] == [0, 10, 20, 25]


@pytest.mark.parametrize(
    ("overrides", "records", "expected"),
    [
        ([], 100, 4),
        ([], 144, 8),
        ([], 10_000, 16),
        (["algorithm=grpo"], 10_000, 4),
        (["workers=ray", "workers.world_size=3"], 10_000, 18),
    ],
)
def test_the_batch_follows_the_records_and_divides_over_the_ranks(overrides, records, expected):
    config = load_config(["data.train_files=generated:timelines", *overrides])
    assert default_batch(config, records, ranks=config.workers.world_size or 1) == expected


def test_a_command_that_began_a_run_of_orarl_by_default_still_means_that(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copy"))
    settings = json.loads((FORMAT_2 / "expected.json").read_text())["settings"]
    old = load_config(settings)
    assert (old.algorithm.name, old.trainer.export, old.trainer.val_every) == ("orarl", "last", 0)
    assert load_config(["trainer.output_dir=new"]).algorithm.name == "auto"


def test_a_run_of_auto_from_a_release_goes_on_without_oracles(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copy"))
    settings = json.loads((FORMAT_2 / "expected.json").read_text())["settings"]
    stored = OmegaConf.load("run/config.yaml")
    stored.algorithm.update(name="auto", oracle=False, estimator="grpo", stages=["advantage", "maxent"])
    OmegaConf.save(stored, "run/config.yaml")
    algorithm = load_config([*settings, "algorithm=auto"]).algorithm
    assert not algorithm.oracle
    assert algorithm.collect == list(stored.algorithm.collect)
