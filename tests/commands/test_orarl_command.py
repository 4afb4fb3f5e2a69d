"""The `orarl` command: its subcommands, its help, its search of the settings, and completion in a shell."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from orarl import __main__ as entry
from orarl.completion import complete
from orarl.config.help import LISTED_KEYS
from orarl.config.schema import KEYS
from orarl.trainer.logs.progress import format_duration
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, series

SCREEN_LINES = 24


@pytest.fixture
def orarl(script_command):
    return partial(script_command, entry)


@pytest.mark.parametrize("words", [[], ["train"], ["evaluate"]])
def test_the_help_fits_on_a_screen_and_names_only_keys_that_exist(orarl, words):
    text = orarl(*words, "--help").succeeded().stdout
    assert len(text.splitlines()) <= SCREEN_LINES
    for key in re.findall(r"(\w+\.\w+)[\w.]*=", text):
        assert key in KEYS


@pytest.mark.parametrize("word", ["trian", "data.task=math"])
def test_a_first_word_that_is_no_command_is_refused(orarl, word):
    orarl(word).refused("train")


def test_keys_lists_every_key(orarl):
    listed = re.findall(r"^([\w.]+)=", orarl("keys").succeeded().stdout, re.M)
    assert set(listed) == {*LISTED_KEYS, "algorithm", "rollout", "sampler", "workers"}


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("on-policy", "rollout.max_staleness"),
        ("off-policy", "workers.sampler_ranks"),
        ("KV cache", "rollout.gpu_memory_utilization"),
        ("gradient accumulation", "actor.micro_batch_tokens"),
        ("micro-batch", "actor.micro_batch_tokens"),
        ("QLoRA", "model.quantize"),
        ("early stopping", "trainer.patience"),
    ],
)
def test_a_search_for_a_usual_term_finds_its_setting(orarl, term, key):
    found = re.findall(r"^([\w.]+)=", orarl("keys", *term.split()).succeeded().stdout, re.M)
    assert key in found
    assert len(found) <= 4


def test_files_and_a_recipe_stand_for_their_settings(orarl, train, base, tmp_path):
    records = tiny.write_jsonl(tmp_path / "my, own (1).jsonl", tiny.rows())
    (tmp_path / "mine.yaml").write_text("rollout: {n: 4}")
    others = [setting for setting in base if not setting.startswith("data.train_files=")]

    orarl("train", records.name, "trainer.output_dir=run", "mine.yaml", *others).succeeded()
    run = RunFolder(tmp_path / "run")
    assert_same_weights(run, train("rollout.n=4"))

    val = tiny.write_jsonl(tmp_path / "val.jsonl", tiny.rows(7))
    table = orarl("evaluate", "run/model", val, "trainer.output_dir=scored").succeeded().stdout
    score = json.loads((tmp_path / "scored" / "evaluation.json").read_text())["score"]
    assert score == series(run, "val/score")[-1]
    heading, *_, last_row = table.splitlines()[:-1]
    assert last_row.index(f"{score:.3f}") == heading.index("score")


@pytest.mark.parametrize(
    ("words", "named"), [(["a.csv", "b.csv"], "b.csv"), (["trainer.steps", "5"], "trainer.steps=VALUE")]
)
def test_a_word_that_fits_nowhere_is_refused(orarl, words, named):
    orarl("train", *words).refused(named)


def test_each_step_shows_its_phase_its_running_means_and_the_validations(train, caplog):
    run = train("trainer.sft_steps=1", "trainer.steps=3")
    sft, _, last = [message for message in caplog.messages if re.match(r"(SFT|RL) step", message)]
    scores = series(run, "val/score")
    assert re.match(r"SFT step 1/3, about \d+ s left: loss ", sft)
    assert f"reward {sum(series(run, 'reward/mean')) / 2:.3f}, length " in last
    assert f"entropy {sum(series(run, 'actor/entropy')[-2:]) / 2:.2f}" in last
    assert f"val {scores[-1]:.3f} (best {max(scores):.3f})" in last


def test_a_dry_run_estimates_a_time_that_grows_with_the_steps(orarl, base):
    def estimate(steps):
        text = orarl("train", *base, "trainer.dry_run=true", f"trainer.steps={steps}").succeeded().stdout
        return float(re.search(r"Time: about ([\d.]+) h", text)[1])

    assert estimate(10**10) == pytest.approx(10 * estimate(10**9), rel=0.05)


@pytest.mark.parametrize(("seconds", "text"), [(12, "10 s"), (200, "3 min"), (9000, "2.5 h")])
def test_a_time_is_rounded_as_coarsely_as_it_is_known(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("orarl tr", ["train "]),
        ("orarl train data.csv trainer.mi", ["trainer.minutes=", "trainer.min_gain="]),
        ("orarl train algorithm=gr", ["grpo "]),
        ("orarl train data.task=ent", ["entities "]),
        ("orarl train trainer.dry_run=", ["true ", "false "]),
        ("orarl train data.train_files=", []),
        ("orarl train ", []),
    ],
)
def test_completion_offers_commands_keys_and_values_and_leaves_files_to_the_shell(line, expected):
    assert complete(line) == expected


def test_bash_takes_the_completion_script_and_its_command_answers():
    script = """
    eval "$(orarl completion)"
    eval "words=($(complete -p orarl))"
    COMP_LINE="orarl ev" COMP_POINT=8 ${words[-2]} orarl ev orarl
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert result.stdout == "evaluate \n", result.stderr
