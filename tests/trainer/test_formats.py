"""Run folders that a release wrote. Never regenerate one: a new format version adds a folder of its own."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from orarl.config.schema import KEYS
from orarl.errors import InputError
from orarl.jobs.evaluate import evaluate
from orarl.reporting.page import render
from orarl.reporting.runs import find_runs
from orarl.trainer import build, trainer
from orarl.trainer.run.changes import PART_WORDING, ChangeKind, Part
from orarl.trainer.run.fingerprint import run_fingerprint
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import FORMAT, Length, PinnedDefault
from orarl.trainer.run.migrations.fingerprints import is_same_comparison_run
from orarl.trainer.run.migrations.settings import pinned_defaults, stored_length
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.runs import ROOT, responses, series
from tests.helpers.stored_runs import FIXTURES, FORMAT_1, FORMAT_2, files_holding, recorded, recorded_text

STATE_FILE = Path("run/checkpoints/step_000002/state.json")
# The command that 5c3730e ran for 2 steps in fixed_since_1/fixed.
FIXED_COMMAND = [
    "model.path=model",
    "model.lora_rank=1",
    "model.lora_targets=[q_proj]",
    "model.dtype=bfloat16",
    "data.train_files=rows.jsonl",
    "data.prompts_per_step=2",
    "trainer.samples_every=0",
    "trainer.output_dir=fixed",
    "reward.function=reward.py:score",
    "++reward.kwargs.api_key=made-up-key-1",
    "reward.processes=0",
    "reference.kl_loss_coef=0.1",
    "reference.ema=true",
    "sampler=unlock",
    "sampler.fraction_at_start=0.5",
    "sampler.task_ids=[0,1,2,3,4]",
]


def train_with(*overrides, recipe=None):
    return trainer.train(load_config(overrides, recipe=recipe))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_run_folder_resumes_evaluates_and_reports(fixture, tmp_path, monkeypatch):
    """`expected.json` holds the settings, and what the release that wrote step 2 made of steps 3 and 4."""
    project = shutil.copytree(fixture, tmp_path / "copy")
    monkeypatch.chdir(project)
    expected = json.loads((fixture / "expected.json").read_text())

    evaluation = ["model.path=run/model", "data.val_files=rows.jsonl", "trainer.output_dir=evaluation"]
    assert evaluate(load_config(evaluation, train=False))["score"] == pytest.approx(expected["val/score"])
    assert "val/score" in render(find_runs([project / "run"]), 2, 2)

    run = train_with(*expected["settings"], "trainer.steps=4")
    assert [rows for _, rows in responses(run)] == expected["responses"]
    for key, values in expected["metrics"].items():
        assert series(run, key) == pytest.approx(values, rel=1e-3, abs=1e-6), key


# Format 1


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    """Return a project with runs of format 1 whose settings, prompts or oracles would be others today."""
    project = shutil.copytree(ROOT / "tests" / "fixtures" / "fixed_since_1", tmp_path / "copy")
    shutil.copytree(FORMAT_1 / "model", project / "model")
    monkeypatch.chdir(project)
    return project


def test_the_report_hides_the_key_that_format_1_stored(old_runs):
    assert "made-up-key" not in render(find_runs([old_runs / "fixed"]), 2, 2)


def test_a_run_whose_rows_a_fix_changes_resumes_with_its_settings_and_says_what_changed(old_runs):
    with pytest.raises(InputError, match=r"rollout\.n .*8.*4"):
        train_with(*FIXED_COMMAND, "trainer.steps=3", "rollout.n=4")
    for steps in (3, 4):
        run = train_with(*FIXED_COMMAND, f"trainer.steps={steps}", f"++reward.kwargs.api_key=new-key-{steps}")

    assert series(run, "actor/lr") == [3e-5] * 4
    assert series(run, "rollout/importance_weight") == []
    assert {change.step for change in run.changes()} == {2}
    assert (2, ChangeKind.DRAWS_RESTARTED, None) in recorded(run)
    assert "control token now hold it as text (1)" in recorded_text(run)
    assert "1 records train without an oracle" in recorded_text(run)
    assert files_holding(run.path, "made-up-key") == []


def test_a_run_that_was_grpo_under_the_name_orarl_stays_so_and_changed_rows_are_still_refused(old_runs):
    rows = old_runs / "plain.jsonl"
    original = rows.read_text()
    rows.write_text(original.replace("say red", "say bird"))
    with pytest.raises(InputError, match=PART_WORDING[Part.TRAINING_TOKENS]):
        train_with("trainer.steps=3", recipe=old_runs / "bare.yaml")

    rows.write_text(original)
    run = train_with("trainer.steps=3", recipe=old_runs / "bare.yaml")
    assert series(run, "actor/rows") == [16] * 3
    assert run.metadata.pinned_defaults["algorithm.oracle"] == PinnedDefault(asked=True, used=False)
    assert "algorithm.oracle=false" in run.changes()[0].text


def test_a_run_whose_records_have_a_column_that_format_1_left_out_resumes_and_says_so(old_runs):
    """Format 1 gave these records the same ids with and without the column."""
    path = old_runs / "plain.jsonl"
    tiny.write_jsonl(path, [json.loads(line) | {"system": "say one word"} for line in path.read_text().splitlines()])
    run = train_with("trainer.steps=3", recipe=old_runs / "bare.yaml")
    assert len(series(run, "actor/rows")) == 3
    assert "now follow the record's layout" in recorded_text(run)


# Format 2


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """Return the command of the run of format 2, whose files are all older than its last start."""
    project = shutil.copytree(FORMAT_2, tmp_path / "copy")
    monkeypatch.chdir(project)
    (project / "run" / "config.yaml").touch()
    return json.loads((project / "expected.json").read_text())["settings"]


@pytest.fixture
def run(format_2):
    return RunFolder(Path("run"))


def edit_state(**values):
    STATE_FILE.write_text(json.dumps(json.loads(STATE_FILE.read_text()) | values))


def edit_config(run, settings):
    run.write_config(run.settings(KEYS) | settings)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ([], "orarl-seed42-783f1943"),
        (["algorithm=grpo", "actor.lr=1e-5", "trainer.steps=9"], "grpo-seed42-12fc9a43"),
        (["data.train_files=/data/a.jsonl", "++reward.kwargs.api_key=made-up-key-1"], "orarl-seed42-9cf5d521"),
        ([r'rollout.stop=["\n"]'], "orarl-seed42-b277ba19"),
    ],
)
def test_the_same_command_finds_the_folder_that_format_2_named_for_it(overrides, name, run):
    """The names are those that 704c9ab gave these commands."""
    folder = shutil.copytree(run.path, Path("runs", name).absolute())
    assert load_config(overrides).trainer.output_dir == str(folder)


def test_a_finished_run_of_format_2_is_returned_unchanged_in_todays_format(format_2, run):
    history = run.history()
    for _ in range(2):
        train_with(*format_2, "trainer.steps=2")
    assert run.history() == history
    assert run.changes() == []
    assert run.metadata.format == FORMAT
    assert run.metadata.began_in_format == 2
    assert run.checkpoints.state(2).format == FORMAT


def test_untouched_files_that_are_now_read_another_way_resume_and_say_so(format_2, run):
    identity = json.loads(STATE_FILE.read_text())["identity"]
    edit_state(identity=identity | {"the training rows": "as that release read them"})
    train_with(*format_2, "trainer.steps=3")
    assert series(run, "step") == [0, 1, 2, 3]
    assert recorded(run) == [(2, ChangeKind.RELEASE_NOTE, None), (2, ChangeKind.DRAWS_RESTARTED, None)]


def test_edited_files_of_an_old_run_are_refused_and_nothing_is_upgraded(format_2, run):
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace("cat", "dog"))
    later = time.time() + 1
    os.utime(rows, (later, later))
    with pytest.raises(InputError, match=PART_WORDING[Part.TRAINING_TOKENS]):
        train_with(*format_2, "trainer.steps=3")
    assert run.checkpoints.state(2).format == 2


def test_an_old_run_keeps_the_backslash_that_its_command_then_meant(format_2, run):
    edit_config(run, {"rollout.stop": [r"\n"]})
    assert load_config([*format_2, r'rollout.stop=["\n"]']).rollout.stop == [r"\n"]


def test_an_old_run_on_a_server_keeps_the_sum_as_an_unfinished_episodes_reward(run):
    edit_config(run, {"env.url": "http://game.invalid"})
    assert pinned_defaults(run)["env.unfinished_reward"] == PinnedDefault(asked=None, used="sum")


def test_an_old_run_and_its_export_keep_the_instruction_after_the_question(run):
    assert pinned_defaults(run)["data.instruction_position"].used == "after"
    assert Protocol.read(run.path / "model").data.instruction_position == "after"


def test_an_old_auto_run_keeps_the_supervised_steps_that_it_took(run):
    edit_config(run, {"trainer.sft_steps": "auto"})
    assert stored_length(run, records=12) == Length(supervised_steps=1, records=12)


def test_an_old_runs_metadata_has_todays_names(run):
    parent = {"run": "/first", "step": 1, "changes": [], "rescored": True}
    run.metadata_file.write_text(json.dumps({"format": 2, "kept": {"actor.lr": [None, 3e-5]}, "parent": parent}))
    assert run.metadata.pinned_defaults == {"actor.lr": PinnedDefault(asked=None, used=3e-5)}
    assert run.metadata.parent.rescored


def test_the_stages_inside_an_old_refill_are_listed_beside_the_others(run):
    edit_state(stages={"refill": {"Counting": {"count": 2}, "media": {"failures": 1}}, "update": {"coef": 0.1}})
    stages = run.checkpoints.state(2).phases[-1].stages
    assert stages == {"Counting": {"count": 2}, "media": {"broken": []}, "update": {"coef": 0.1}}


@pytest.mark.parametrize(
    ("sentence", "steps_that_compare"),
    [
        ("the reward's code changed", [2]),
        ("the validation rows or limits changed", [2]),
        ("in this branch, the reward's code changed", [0, 1, 2]),
        ("torch was 1.0 and is now 2.0", [0, 1, 2]),
    ],
)
def test_an_old_sentence_still_says_which_scores_compare(sentence, steps_that_compare, run):
    tiny.write_jsonl(run.metrics_file, [{"step": step, "val/score": 0.5} for step in range(3)])
    tiny.write_jsonl(run.changes_file, [{"step": 1, "change": sentence}])
    assert [row["step"] for row in run.scores()] == steps_that_compare


@pytest.mark.parametrize(("overrides", "is_same"), [([], True), (["rollout.n=4"], False)])
def test_a_finished_run_of_an_old_comparison_is_recognised(overrides, is_same, format_2, run):
    state = json.loads(STATE_FILE.read_text())
    compared = {"format": 1, "fixed": state["identity"], "watched": state["watched"]}
    (run.path / "compared.json").write_text(json.dumps(compared))
    shutil.rmtree(run.checkpoints.folder)  # as --discard-weights does
    with build.prepare_run(load_config([*format_2, "trainer.steps=2", *overrides])) as prepared:
        contents = prepared.contents()
        assert is_same_comparison_run(run, compared, contents, run_fingerprint(contents)) == is_same
