"""Run folders that a release wrote. Never regenerate one: a new format version adds a folder of its own."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from orarl.config.loading import load_config
from orarl.config.schema import KEYS
from orarl.errors import InputError
from orarl.jobs.inference import jobs
from orarl.reporting.page import render
from orarl.reporting.runs import find_runs
from orarl.trainer import build
from orarl.trainer.run import migrations
from orarl.trainer.run.fingerprint import DATA, run_fingerprint
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import ROOT, responses, series

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("format_*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_run_folder_resumes_evaluates_and_reports(fixture, tmp_path, monkeypatch):
    """`expected.json` holds the settings, and what the release that wrote step 2 made of steps 3 and 4."""
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    expected = json.loads((fixture / "expected.json").read_text())
    evaluation = ["model.path=run/model", "data.val_files=rows.jsonl", "trainer.output_dir=evaluation"]
    assert jobs.evaluate(load_config(evaluation, train=False))["score"] == pytest.approx(expected["val/score"])
    assert "val/score" in render(find_runs([tmp_path / "copy" / "run"]), 2, 2)
    run = build.train(load_config([*expected["settings"], "trainer.steps=4"]))
    assert [rows for _, rows in responses(run)] == expected["responses"]
    for key, values in expected["metrics"].items():
        assert series(run, key) == pytest.approx(values, rel=1e-3, abs=1e-6)


FIXED = [  # the command that 5c3730e ran for 2 steps in fixed_since_1/fixed
    *("model.path=model", "model.lora_rank=1", "model.lora_targets=[q_proj]", "model.dtype=bfloat16"),
    *("data.train_files=rows.jsonl", "data.prompts_per_step=2", "trainer.samples_every=0", "trainer.output_dir=fixed"),
    *("reward.function=reward.py:score", "++reward.kwargs.api_key=made-up-key-1", "reward.processes=0"),
    *("reference.kl_loss_coef=0.1", "reference.ema=true"),
    *("sampler=unlock", "sampler.fraction_at_start=0.5", "sampler.task_ids=[0,1,2,3,4]"),
]


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    """Runs of format 1 whose settings, prompts or oracles would be others today."""
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests" / "fixtures" / "fixed_since_1", tmp_path / "copy"))
    shutil.copytree(FIXTURES[0] / "model", "model")
    return folder


def test_a_run_whose_rows_a_fix_changes_resumes_with_its_settings_and_says_what_changed(old_runs):
    assert "made-up-key" not in render(find_runs([old_runs / "fixed"]), 2, 2)
    with pytest.raises(InputError, match="different run: rollout.n was 8 and is now 4"):
        build.train(load_config([*FIXED, "trainer.steps=3", "rollout.n=4"]))
    for steps in (3, 4):
        run = build.train(load_config([*FIXED, f"trainer.steps={steps}", f"++reward.kwargs.api_key=new-key-{steps}"]))
    assert series(run, "actor/lr") == [3e-5] * 4 and not series(run, "rollout/importance_weight")
    said = " ".join(entry["change"] for entry in run.changes())
    assert {entry["step"] for entry in run.changes()} == {2} and "the order of draws starts anew" in said
    assert "control token now hold it as text (1)" in said and "1 records train without an oracle" in said
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"made-up-key" in path.read_bytes()]


def test_a_run_that_was_grpo_under_the_name_orarl_stays_so_and_changed_rows_are_still_refused(old_runs):
    rows, config = old_runs / "plain.jsonl", load_config(["trainer.steps=3"], recipe=old_runs / "bare.yaml")
    rows.write_text((text := rows.read_text()).replace("say red", "say bird"))
    with pytest.raises(InputError, match="the training rows changed"):
        build.train(config)
    rows.write_text(text)
    run = build.train(config)
    assert series(run, "actor/rows") == [16] * 3 and "algorithm.oracle=false" in run.changes()[0]["change"]


def test_the_same_command_finds_the_folder_that_format_1_named_after_its_key(old_runs):
    folder = shutil.copytree("bare", old_runs / "runs" / "orarl-seed42-b7d4aaf8")
    assert load_config(["actor.lr=3e-5", "++reward.kwargs.api_key=made-up-key-1"]).trainer.output_dir == str(folder)


def test_a_run_whose_records_have_a_column_that_format_1_left_out_resumes_and_says_so(old_runs):
    """Format 1 gave these records the same ids with and without the column."""
    rows = [
        json.loads(line) | {"system": "say one word"} for line in (old_runs / "plain.jsonl").read_text().splitlines()
    ]
    tiny.write_jsonl(old_runs / "plain.jsonl", rows)
    run = build.train(load_config(["trainer.steps=3"], recipe=old_runs / "bare.yaml"))
    assert len(series(run, "actor/rows")) == 3 and "now follow the record's layout" in str(run.changes())


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """Return the command of the run of format 2, whose files are all older than its last start."""
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES[1], tmp_path / "copy"))
    (folder / "run" / "config.yaml").touch()
    return json.loads((folder / "expected.json").read_text())["settings"]


def edit_state(**changes):
    state = json.loads((path := Path("run/checkpoints/step_000002/state.json")).read_text())
    path.write_text(json.dumps(state | {"identity": state["identity"] | changes}))


def test_a_finished_run_of_format_2_is_returned_unchanged_in_todays_format(format_2):
    history = RunFolder(Path("run")).history()
    for _ in range(2):
        run = build.train(load_config([*format_2, "trainer.steps=2"]))
    assert run.history() == history
    assert run.changes() == []
    assert (run.marker()["format"], run.checkpoints.state(2)["format"]) == (3, 3)


def test_untouched_files_that_are_now_read_another_way_resume_and_say_so(format_2):
    edit_state(**{DATA: "as that release read them"})
    run = build.train(load_config([*format_2, "trainer.steps=3"]))
    assert series(run, "step") == [0, 1, 2, 3]
    assert "other prompts or labels" in run.changes()[0]["change"]


def test_edited_files_of_an_old_run_are_refused_and_nothing_is_upgraded(format_2):
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("cat", "dog"))
    os.utime(rows, (time.time() + 1,) * 2)
    with pytest.raises(InputError, match="the training rows changed"):
        build.train(load_config([*format_2, "trainer.steps=3"]))
    assert RunFolder(Path("run")).checkpoints.state(2)["format"] == 2


def test_an_old_run_keeps_the_backslash_that_its_command_then_meant(format_2):
    run = RunFolder(Path("run"))
    run.write_config(run.settings(KEYS) | {"rollout.stop": [r"\n"]})
    assert load_config([*format_2, r'rollout.stop=["\n"]']).rollout.stop == [r"\n"]


def test_an_old_auto_run_keeps_the_supervised_steps_that_it_took(format_2):
    run = RunFolder(Path("run"))
    run.write_config(run.settings(KEYS) | {"trainer.sft_steps": "auto"})
    assert migrations.stored_length(run, records=12) == (1, 12)


@pytest.mark.parametrize(("changes", "same"), [([], True), (["rollout.n=4"], False)])
def test_a_finished_run_of_an_old_comparison_is_recognised(changes, same, format_2):
    run = RunFolder(Path("run"))
    state = run.checkpoints.state(2)
    compared = {"format": 1, "fixed": state["identity"], "watched": state["watched"]}
    shutil.rmtree(run.checkpoints.folder)  # as --discard-weights does
    with build.planned(load_config([*format_2, "trainer.steps=2", *changes])) as plan:
        contents = plan.contents()
        assert migrations.is_same_comparison_run(run, compared, contents, run_fingerprint(contents)) == same
