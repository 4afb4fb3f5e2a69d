"""Train with what `pip install` gives today on Python 3.12, with no lock and within verl's caps."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny_vision
from tests.helpers.runs import ROOT, assert_same_training, series

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def unlocked_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlocked")
    source = folder / "source"
    environment = folder / "environment"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    uv = Path(sys.executable).with_name("uv")
    base_python = os.environ.get("ORARL_PYTHON_312", "3.12")
    subprocess.run([uv, "venv", "--quiet", "--seed", "--python", base_python, environment], cwd=folder, check=True)
    python = environment / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", ".[video,math]"], cwd=source, check=True)
    yield python
    shutil.rmtree(folder)


@pytest.fixture
def train_unlocked(unlocked_python, base, tmp_path):
    def run(*overrides, folder):
        command = [unlocked_python, "-m", "orarl.main", *base, f"trainer.output_dir={tmp_path / folder}", *overrides]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        return RunFolder(tmp_path / folder)

    return run


def test_a_text_run_that_moves_to_it_and_back_is_the_unbroken_run(train, train_unlocked):
    train("trainer.steps=1", folder="moved")
    train_unlocked("trainer.steps=2", folder="moved")
    assert_same_training(train(folder="moved"), train())


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
def test_it_trains_on_a_video_file_as_the_lock_does(train, train_unlocked, tmp_path, kind):
    records = tiny_vision.write_rows(tmp_path)
    settings = [
        f"model.path={tiny_vision.save_model(tmp_path / 'model', kind)}",
        f"data.train_files={records}",
        "data.val_files=null",
        f"reward.function={ROOT}/tests/user_rewards.py:spread",
        "actor.lr=1e-4",
        "trainer.steps=2",
    ]
    assert_same_training(train_unlocked(*settings, folder="unlocked"), train(*settings))


def test_its_maths_reward_scores(train_unlocked, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"prompt": "one two", "answer": "3"}\n' * 4)
    settings = ["data.train_files=sums.jsonl", "data.val_files=null", "data.task=math", "algorithm=grpo"]
    run = train_unlocked(*settings, "trainer.steps=1", folder="sums")
    assert len(series(run, "reward/mean")) == 1
