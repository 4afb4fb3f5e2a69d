from orarl.trainer.run_folder import RunFolder
from tests.conftest import assert_same_weights, series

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
    assert "trainer.start_from=" in command("--resume", "moved é", "actor.lr=1")[2]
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
