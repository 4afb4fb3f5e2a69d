import json
import shlex
import shutil

import pytest

from orarl import export
from orarl.config.loading import load_config
from orarl.jobs.inference import jobs
from orarl.trainer.run.folder import RunFolder
from tests.helpers.runs import assert_same_weights, responses, series
from tests.trainer.test_formats import FIXTURES

REWARD = "def score(response, api_key):\n    assert api_key.endswith('fgh')\n    return len(response)\n"


def test_resume_needs_only_the_folder_even_when_it_has_moved_and_the_reward_is_gone(
    command, base, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text(REWARD)
    monkeypatch.setenv("JUDGE_KEY", "sk-0123456789abcdefgh")
    own = *base, "algorithm=grpo", "reward.function=mine.py:score", "reward.kwargs.api_key=${oc.env:JUDGE_KEY}"
    assert (
        command(*own, "trainer.output_dir=whole")[0]
        == command(*own, "trainer.output_dir=part", "trainer.steps=1")[0]
        == 0
    )
    (tmp_path / "mine.py").unlink()
    (tmp_path / "part").rename(tmp_path / "moved é")
    code, _, errors = command("--resume", "moved é", "trainer.steps=3")
    assert code == 0, errors
    assert_same_weights(RunFolder(tmp_path / "moved é"), RunFolder(tmp_path / "whole"))
    advice = shlex.split(command("--resume", "moved é", "actor.lr=1e-3")[2].rpartition("command: ")[2])
    assert command("--resume", "moved é", "actor.lr=1e-3", *advice)[0] == 0
    assert series(RunFolder(tmp_path / "moved é-branch1"), "actor/lr")[-1] == 1e-3
    assert "is not a run folder" in command("--resume", ".")[2]
    monkeypatch.delenv("JUDGE_KEY")
    code, _, errors = command("--resume", "moved é")
    assert code == 2 and "JUDGE_KEY" in errors


def test_a_sweep_names_its_folders_and_outlives_a_failed_job(command, base, tmp_path):
    for _ in range(2):
        code, _, errors = command("-m", *base, "rollout.n=1,4,6", "trainer.steps=1", "trainer.output_dir=sweep")
        assert code == 2 and "These jobs failed, as said above: rollout.n=1." in errors
    folders = sorted((tmp_path / "sweep").iterdir())
    assert [path.name[:-9] for path in folders] == ["orarl-seed42-n_4", "orarl-seed42-n_6"]
    assert [series(RunFolder(path), "step") for path in folders] == [[0, 1]] * 2


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_released_run_folder_exports_branches_and_resumes_from_its_name_alone(
    fixture, command, script_command, tmp_path
):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    expected = json.loads((fixture / "expected.json").read_text())
    code, _, errors = script_command(export, "run:2", "--to", "shipped")
    assert code == 0, errors
    evaluation = ["model.path=shipped", "data.val_files=rows.jsonl", "trainer.output_dir=evaluation"]
    assert jobs.evaluate(load_config(evaluation, train=False))["score"] == pytest.approx(expected["val/score"])
    branch = *expected["settings"], "trainer.start_from=run:2", "trainer.output_dir=branch"
    for folder, arguments in (("branch", branch), ("run", ("--resume", "run"))):
        code, _, errors = command(*arguments, "trainer.steps=4")
        assert code == 0, errors
        assert [rows for _, rows in responses(RunFolder(tmp_path / folder))][-2:] == expected["responses"][-2:]
    assert "in this branch" not in str(RunFolder(tmp_path / "branch").changes())
