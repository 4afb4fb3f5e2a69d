"""However a method is named, it is the one that runs."""

import sys

import pytest

from orarl.cli import run_command
from orarl.config.loading import load_config
from orarl.trainer.run.folder import RunFolder
from tests.helpers.runs import assert_same_weights, series


@pytest.fixture
def compose(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text, encoding="utf-8")
        monkeypatch.setattr(sys, "argv", ["orarl", *arguments])
        run_command((composed := []).append, "")
        return composed[0]

    return run


@pytest.mark.parametrize(
    ("text", "same"),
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
@pytest.mark.parametrize("file", ["mine_yaml", "mine_yml", "config_yaml"])
def test_a_recipe_equals_the_command_that_it_stands_for(compose, text, same, file):
    files = {file: text, "base_yml": "algorithm: listwise\nrollout: {n: 6, top_p: 0.5}"}
    config = compose("--config-dir", ".", "--config-name", file.partition("_")[0], "trainer.steps=3", **files)
    assert config == load_config([*same, "trainer.steps=3"])


def test_a_built_in_name_chooses_its_method_and_a_recipe_may_be_given_by_path(compose):
    assert compose("algorithm.name=sft") == compose("-cn", "a.yml", a_yml="algorithm: sft") == compose("algorithm=sft")


def test_a_runs_own_config_repeats_it_and_takes_overrides(command, base, tmp_path):
    template = "data.oracle_template={{ answer }}{# it's ${x} #}".replace("${", r"\${")
    assert command(*base, "algorithm=sft", template, "trainer.output_dir=run")[0] == 0
    again = "--config-dir", "run", "--config-name", "config"
    assert command(*again, "trainer.output_dir=again")[0] == 0
    assert_same_weights(RunFolder(tmp_path / "run"), RunFolder(tmp_path / "again"))
    assert command(*again, "algorithm=orarl", "trainer.output_dir=other")[0] == 0
    assert series(RunFolder(tmp_path / "other"), "orarl/selection/groups") == [4] * 3
