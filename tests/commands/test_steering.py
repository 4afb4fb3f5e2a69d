"""Resuming, sweeping and branching from the command line."""

import json
import shlex
import shutil

import pytest

from orarl import export
from orarl.jobs.evaluate import evaluate
from orarl.trainer.run.changes import ChangeKind
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from tests.helpers.runs import assert_same_weights, responses, series
from tests.helpers.stored_runs import FIXTURES

REWARD = """def score(response, api_key):
    assert api_key.endswith("fgh")
    return len(response)
"""


def test_resume_needs_only_the_folder_even_when_it_has_moved_and_the_reward_is_gone(
    command, base, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(REWARD)
    monkeypatch.setenv("JUDGE_KEY", "sk-0123456789abcdefgh")
    settings = [*base, "algorithm=grpo", "reward.function=mine.py:score", "reward.kwargs.api_key=${oc.env:JUDGE_KEY}"]
    command(*settings, "trainer.output_dir=whole").succeeded()
    command(*settings, "trainer.output_dir=part", "trainer.steps=1").succeeded()
    (tmp_path / "mine.py").unlink()
    (tmp_path / "part").rename(tmp_path / "moved é")

    command("--resume", "moved é", "trainer.steps=3").succeeded()
    assert_same_weights(RunFolder(tmp_path / "moved é"), RunFolder(tmp_path / "whole"))

    with_other_rate = ["--resume", "moved é", "actor.lr=1e-3"]
    advice = shlex.split(command(*with_other_rate).stderr.rpartition("command: ")[2])
    command(*with_other_rate, *advice).succeeded()
    assert series(RunFolder(tmp_path / "moved é-branch1"), "actor/lr")[-1] == 1e-3

    monkeypatch.delenv("JUDGE_KEY")
    command("--resume", "moved é").refused("JUDGE_KEY")


def test_resume_refuses_a_folder_without_a_run(command):
    command("--resume", ".").refused("--resume .")


def test_a_sweep_names_its_folders_and_outlives_a_failed_job(command, base, tmp_path):
    for _ in range(2):
        result = command("-m", *base, "rollout.n=1,4,6", "trainer.steps=1", "trainer.output_dir=sweep")
        assert result.code == 2
        assert "rollout.n=1" in result.stderr.splitlines()[-1]
    folders = sorted((tmp_path / "sweep").iterdir())
    assert [folder.name.rpartition("-")[0] for folder in folders] == ["orarl-seed42-n_4", "orarl-seed42-n_6"]
    assert [series(RunFolder(folder), "step") for folder in folders] == [[0, 1], [0, 1]]


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_run_folder_exports_branches_and_resumes_from_its_name_alone(
    fixture, command, script_command, tmp_path
):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    expected = json.loads((fixture / "expected.json").read_text())

    def last_responses(run):
        return [rows for _, rows in responses(run)][-2:]

    script_command(export, "run:2", "--to", "shipped").succeeded()
    evaluation = ["model.path=shipped", "data.val_files=rows.jsonl", "trainer.output_dir=evaluation"]
    assert evaluate(load_config(evaluation, train=False))["score"] == pytest.approx(expected["val/score"])

    command(
        *expected["settings"], "trainer.start_from=run:2", "trainer.output_dir=branch", "trainer.steps=4"
    ).succeeded()
    branch = RunFolder(tmp_path / "branch")
    assert last_responses(branch) == expected["responses"][-2:]
    assert ChangeKind.CHANGED_IN_BRANCH not in {change.kind for change in branch.changes()}

    command("--resume", "run", "trainer.steps=4").succeeded()
    assert last_responses(RunFolder(tmp_path / "run")) == expected["responses"][-2:]
