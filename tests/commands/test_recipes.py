"""A recipe equals the command that it stands for. However a method is named, it is the one that runs."""

import sys
from pathlib import Path

import pytest

from orarl.cli import run_command
from orarl.errors import InputError
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from tests.helpers.runs import assert_same_weights, series

INCLUDED = {
    "base.yml": "algorithm: listwise\nrollout: {n: 6, top_p: 0.5}",
    "child.yaml": "defaults: [base]\nalgorithm: rloo\nrollout: {n: 5}",
    "size/small.yaml": "# @package _global_\nrollout: {n: 3}",
}


@pytest.fixture
def compose(monkeypatch, tmp_path):
    """Return a function that writes these files, and gives the config that a command line resolves to."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["orarl", *arguments])
        configs = []
        run_command(configs.append, "")
        return configs[0]

    return run


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("", []),
        ("actor: {lr: 0.5}", ["actor.lr=0.5"]),
        ("\ufeffdefaults: [_self_]\r\nactor: {lr: 0.5}", ["actor.lr=0.5"]),
        ("algorithm: sft", ["algorithm=sft"]),
        ("algorithm: {name: sft}", ["algorithm=sft"]),
        ("defaults: [{override algorithm: grpo}]\nsampler: unlock", ["algorithm=grpo", "sampler=unlock"]),
        ("defaults: [{algorithm: grpo}]\nalgorithm: {name: mine}", ["algorithm=grpo", "algorithm.name=mine"]),
        ("defaults: [base, _self_]\nrollout: {n: 4}", ["algorithm=listwise", "rollout.n=4", "rollout.top_p=0.5"]),
        ("defaults: [base]\nalgorithm: xdr", ["algorithm=xdr", "rollout.n=6", "rollout.top_p=0.5"]),
    ],
)
@pytest.mark.parametrize("file", ["mine.yaml", "mine.yml", "config.yaml"])
def test_a_recipe_equals_the_command_that_it_stands_for(compose, recipe, overrides, file):
    arguments = ["--config-dir", ".", "--config-name", Path(file).stem, "trainer.steps=3"]
    assert compose(*arguments, files=INCLUDED | {file: recipe}) == load_config([*overrides, "trainer.steps=3"])


@pytest.mark.parametrize(
    ("defaults", "method", "samples"),
    [
        ("[_self_, base]", "listwise", 6),
        ("[child]", "rloo", 5),
        ("[base, child]", "rloo", 5),
        ("[child, base]", "listwise", 6),
        ("[{algorithm: grpo}, child]", "grpo", 5),
        ("[base, {size: small}]", "listwise", 3),
    ],
)
def test_a_later_entry_of_the_defaults_wins_and_a_recipes_method_beats_those_it_includes(
    compose, defaults, method, samples
):
    config = compose("-cd", ".", "-cn", "mine", files=INCLUDED | {"mine.yaml": f"defaults: {defaults}"})
    assert config.algorithm.name == method
    assert config.rollout.n == samples


def test_a_recipe_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("defaults: [b]")
    (tmp_path / "b.yaml").write_text("defaults: [a]")
    with pytest.raises(InputError, match="a.yaml"):
        load_config(recipe=tmp_path / "a.yaml")


def test_a_built_in_name_chooses_its_method(compose):
    assert compose("algorithm.name=sft") == compose("algorithm=sft")


def test_a_recipe_may_be_given_by_its_path(compose):
    assert compose("-cn", "a.yml", files={"a.yml": "algorithm: sft"}) == compose("algorithm=sft")


def test_a_runs_config_repeats_it_and_takes_overrides(command, base, tmp_path):
    def train(folder, *arguments):
        command(*arguments, f"trainer.output_dir={folder}").succeeded()
        return RunFolder(tmp_path / folder)

    run = train("run", *base, "algorithm=sft", r"data.oracle_template={{ answer }}{# it's \${x} #}")
    its_config = ["--config-dir", "run", "--config-name", "config"]
    assert_same_weights(train("again", *its_config), run)
    with_other_method = train("other", *its_config, "algorithm=orarl")
    assert series(with_other_method, "orarl/selection/groups") == [4] * 3
