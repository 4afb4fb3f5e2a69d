"""Code that a run folder names runs only if this user has named that same code."""

import json
import shutil
import sys

import pytest

from orarl.cli import run_command
from orarl.errors import InputError
from orarl.trainer.run import trust
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import PinnedDefault, RunMetadata
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny

CODE = "import part\ndef score(response):\n    return part.FACTOR\n"


@pytest.fixture(autouse=True)
def _nothing_is_trusted_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def reward(tmp_path):
    """Return the import path of a reward in two files."""
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "reward.py").write_text(CODE)
    (folder / "part.py").write_text("FACTOR = 1\n")
    return f"{folder}/reward.py:score"


@pytest.fixture
def their_run(tmp_path):
    """Return a function that writes someone else's run folder, as far as resolving a config reads it."""

    def write(settings, pinned=None):
        run = RunFolder(tmp_path / "theirs")
        run.checkpoints.path(1).mkdir(parents=True)
        run.write_metadata(RunMetadata(pinned_defaults=pinned or {}))
        run.write_config(load_config([]).settings() | settings)
        return run.path

    return write


def branch(run, *overrides):
    return load_config([f"trainer.start_from={run}:last", "trainer.dry_run=true", *overrides])


@pytest.mark.parametrize("key", ["reward.function", "tools.functions", "trainer.trackers", "algorithm.terms"])
def test_a_branch_refuses_the_parents_code(key, their_run, reward):
    with pytest.raises(InputError, match=f"{key}={reward}"):
        branch(their_run({key: [reward]}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.task", "their.module:Task"),
        ("data.train_files", [{"path": "/rows.jsonl", "reward": ["their.module:score"]}]),
        ("env.url", "http://their.invalid:8000"),
        ("data.release", "/their/release"),
        ("rollout.engine_kwargs", {"worker_cls": "their.Worker"}),
    ],
)
def test_code_is_refused_wherever_it_is_named(key, value, their_run):
    with pytest.raises(InputError, match=f"{key}="):
        branch(their_run({key: value}))


def test_resume_refuses_the_runs_code(their_run, reward, monkeypatch, capsys):
    run = their_run({"reward.function": [reward]})
    monkeypatch.setattr(sys, "argv", ["orarl", "--resume", str(run)])
    with pytest.raises(SystemExit):
        run_command(pytest.fail, "")
    assert f"reward.function={reward}" in capsys.readouterr().err


def test_a_runs_pinned_defaults_bring_no_code(their_run, reward):
    run = their_run({}, pinned={"reward.function": PinnedDefault(asked=["task"], used=[reward])})
    with pytest.raises(InputError, match=f"reward.function={reward}"):
        load_config([f"trainer.output_dir={run}"])


@pytest.mark.parametrize("override", ["reward.function={reward}", "model.trust_remote_code=true"])
def test_code_runs_if_the_command_names_or_allows_it(override, their_run, reward):
    run = their_run({"reward.function": [reward]})
    assert branch(run, override.format(reward=reward)).reward.function == [reward]


def test_code_runs_if_an_earlier_job_named_it(their_run, reward):
    run = their_run({"reward.function": [reward]})
    trust.remember(reward)
    assert branch(run).reward.function == [reward]


def test_a_run_does_not_choose_the_arguments_of_trusted_code(their_run, reward):
    trust.remember_config(load_config([f"reward.function={reward}", "++reward.kwargs.url=mine"]))
    with pytest.raises(InputError, match="reward.function="):
        branch(their_run({"reward.function": [reward], "reward.kwargs": {"url": "theirs"}}))


@pytest.mark.parametrize(
    ("file", "trusted"), [("notes.txt", True), ("reward.py", False), ("part.py", False), ("flash_attn.py", False)]
)
def test_a_copy_is_trusted_by_its_content(file, trusted, reward, tmp_path):
    trust.remember(reward)
    copy = shutil.copytree(tmp_path / "mine", tmp_path / "copy")
    with (copy / file).open("a") as opened:
        opened.write("ADDED = 1\n")
    assert trust.is_trusted(f"{copy}/reward.py:score") == trusted


def test_a_models_code_is_trusted_by_its_content(their_run, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    (model / "tokenization.py").write_text("A = 1\n")
    run = their_run({"model.path": str(model), "model.trust_remote_code": True})
    with pytest.raises(InputError, match="model.trust_remote_code=true"):
        branch(run)
    trust.remember_model(model)
    assert branch(run).model.trust_remote_code
    (model / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": "other/repo--a.B"}}))
    assert not trust.is_model_trusted(model)
