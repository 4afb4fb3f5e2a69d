"""The training command: its errors, its dry run, multiruns, and the shipped recipes."""

import gc
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from orarl import evaluate, fetch
from orarl.cli import run_command
from orarl.config.help import markdown_tables
from orarl.slurm import on_ray
from orarl.trainer.run.folder import RunFolder
from orarl.workers import worker
from orarl.workers.model.policy import Policy
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import ROOT, USER_CODE, assert_same_weights, series, untimed

# The arguments, and the keys, values and suggestions that their error must name.
BAD_INPUT = {
    "trainer.sft_steps=1.5": ["trainer.sft_steps=1.5"],
    "trainer.sft_steps=5 trainer.steps=5": ["trainer.sft_steps=5", "trainer.steps=5"],
    "algorithm=sft trainer.sft_steps=1": ["algorithm=sft", "trainer.sft_steps"],
    "algorithm=sft teacher.coef=1": ["algorithm=sft", "teacher"],
    "actor.importance_bounds=[2,5]": ["actor.importance_bounds"],
    "trainer.step=5": ["trainer.step.", "trainer.steps"],
    "+typo=1": ["typo"],
    "+actor.typo=1": ["actor.typo"],
    "lr=1": ["actor.lr"],
    "algorithm=ppo": ["algorithm=ppo", "grpo"],
    "actor=5": ["actor"],
    "trainer.steps=many": ["trainer.steps", "many"],
    "trainer.steps": ["trainer.steps"],
    "trainer.steps=0": ["trainer.steps=0"],
    "actor.lr=nan": ["actor.lr=nan"],
    "model.dtype=fp16": ["model.dtype=fp16", "bfloat16"],
    "rollout.n=1": ["rollout.n=1"],
    "rollout.n=3": ["rollout.n=3"],
    "rollout.temperature=0": ["rollout.temperature=0.0"],
    "algorithm.selection_positive_quota=2 algorithm.selection_negative_quota=2": ["quota", "3"],
    "trainer.epochs=2": ["trainer.epochs", "trainer.steps"],
    "workers=local workers.world_size=2": ["workers.world_size", "workers=ray"],
    "workers=ray workers.world_size=3 data.prompts_per_step=4": ["workers.world_size=3", "3 or 6"],
    "maxent.kl_target=1 maxent.kl_horizon=1 maxent.kl_ctl_step_size=1": ["maxent.beta"],
    "maxent.target_entropy_start=0.5": ["maxent.target_entropy_start"],
    "maxent.target_entropy=1.05": ["maxent.target_entropy=1.05", "ln K"],
    "algorithm=sft maxent.enabled=true": ["maxent.enabled"],
    "algorithm=grpo algorithm.group_by=run": ["algorithm.group_by"],
    "algorithm.stages=[advantage,maxent,selektion]": ["selektion", "selection"],
    "algorithm.loss=pop": ["algorithm.loss=pop"],
    f"algorithm.loss={USER_CODE}:nan_loss algorithm.loss_args.x=1": ["algorithm.loss_args", "nan_loss"],
    "model.freeze=[layer.0]": ["model.freeze", "layer.0"],
    "model.lora_rank=2 model.lora_targets=[qproj]": ["model.lora_targets", "qproj"],
    "data.task=qa": ["data.task=qa"],
    "data.train_files=missing.jsonl": ["data.train_files", "missing.jsonl"],
    "data.train_files=é,x.jsonl": ["data.train_files=é,x.jsonl", """data.train_files='"é, x"'"""],
    "data.train_files=a.jsonl,b.jsonl": ["data.train_files=a.jsonl,b.jsonl"],
    "model.path=./missing": ["model.path", "missing"],
    "model.path=.": ["config.json"],
    "model.path=nobody/nothing": ["orarl fetch model.path=nobody/nothing"],
    "reward.function=missing.py:f": ["reward.function", "missing.py"],
    f"reward.function={ROOT}/tests/user_rewards.py:nativ": ["reward.function", "native"],
    "trainer.trackers=comet": ["trainer.trackers", "comet"],
    "sampler=mixture": ["train.jsonl line 1", "tool_calls"],
    "sampler.fraction_at_start=0.5": ["sampler.fraction_at_start", "sampler=shuffle"],
    "data.train_files=generated:matrices": ["generated:matrices", "timelines"],
    "workers=ray workers.sampler_ranks=1 actor.importance_cap=0": ["workers.sampler_ranks", "actor.importance_cap"],
    "--config-name missing": ["--config-name missing"],
    "model.lora_rank=2 reference.kl_loss_coef=1 reference.ema=true": ["reference.ema", "model.lora_rank"],
    "sampler=unlock sampler.task_ids=[1]": ["sampler=unlock", "sampler.task_ids"],
    "algorithm=orarl algorithm.name=sft": ["algorithm=orarl", "algorithm.name=sft"],
    "trainer.export=4": ["trainer.export=4", "3 steps"],
    "data.min_oracle_reward=high": ["data.min_oracle_reward=high"],
    "data.oracle_template={{answer": ["data.oracle_template"],
    "data.oracle_template={{answr}}": ["data.oracle_template", "'answr'"],
    "reward.verdict=corect": ["reward.verdict=corect"],
}

MODEL_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
open("ran", "w").close()
class Custom(LlamaConfig):
    model_type = "custom"
class Model(LlamaForCausalLM):
    config_class = Custom
"""


@pytest.mark.parametrize("arguments", BAD_INPUT)
def test_bad_input_gets_one_message_before_a_model_loads(command, base, arguments, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "load_weights", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = command(*base, *arguments.split())
    result.refused(*BAD_INPUT[arguments])
    assert "HYDRA" not in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def dry_run(command, base, model_dir, tmp_path):
    """Make a dry run with a model that has no weights, and with a prompt limit that drops 3 of the 12 records."""
    shutil.copytree(model_dir, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = [*base, "model.path=light", "trainer.dry_run=true", "data.max_prompt_tokens=20"]
    return lambda *overrides: command(*settings, *overrides).succeeded()


def test_a_dry_run_shows_the_plan_and_writes_nothing(dry_run, tmp_path):
    result = dry_run()
    assert [path.name for path in tmp_path.iterdir()] == ["light"]
    assert "9 of 12 kept" in result.stderr
    assert "3 dropped: prompt longer than data.max_prompt_tokens=20" in result.stderr
    row = tiny.rows()[0]
    assert f"user {row['prompt']} <eot> assistant\n\nIts oracle:\n{row['answer']} <eot>" in result.stdout
    assert "Plan: 3 steps of 4 prompts x 8 samples of at most 6 tokens, which is 1.33 epochs" in result.stdout
    assert result.stdout.splitlines()[1].split() == ["prompts", "9", "7", "12", "17", "17"]


def test_a_dry_run_shows_a_reward_that_fails_on_a_wrong_response(dry_run, tmp_path):
    (tmp_path / "mine.py").write_text("def score(response, answer):\n    return {answer: 1}[response]")
    result = dry_run("reward.function=mine.py:score")
    assert "raised KeyError" in result.stdout
    assert "Oracles: 9 of 9 records have one." in result.stderr


def test_the_code_of_a_model_runs_only_when_asked_for(command, base, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model_dir, tmp_path / "custom")
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = "custom"
    config["auto_map"] = {"AutoConfig": "custom.Custom", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "custom.py").write_text(MODEL_CODE)
    settings = [*base, "model.path=custom", "trainer.dry_run=true"]

    command(*settings).refused("model.trust_remote_code=true")
    assert not (tmp_path / "ran").exists()
    command(*settings, "model.trust_remote_code=true").succeeded()
    assert (tmp_path / "ran").exists()


def without_method(settings):
    return [setting for setting in settings if not setting.startswith("algorithm=")]


@pytest.fixture
def with_user_group(command, base, tmp_path):
    """Run the command with a config folder that has the group `experiment`."""
    folder = tmp_path / "conf" / "experiment"
    folder.mkdir(parents=True)
    header = "# @package _global_\ndefaults:\n  - override /algorithm: grpo\n"
    (folder / "small.yaml").write_text(header + "rollout: {n: 3}")
    (folder / "typo.yaml").write_text(header + "rollout: {nn: 3}")
    return lambda *overrides: command("--config-dir", "conf", *without_method(base), *overrides)


def test_a_config_group_of_the_user_is_composed(with_user_group):
    result = with_user_group("trainer.dry_run=true", "+experiment=small").succeeded()
    assert "x 3 samples" in result.stdout
    assert "oracle" not in result.stdout


@pytest.mark.parametrize(("word", "key"), [("+experiment=typo", "rollout.nn"), ("+experimnet=small", "experimnet")])
def test_a_typo_in_a_config_group_of_the_user_is_refused(with_user_group, word, key):
    with_user_group(word).refused(key)


def test_a_typo_in_a_recipe_is_refused(command, tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nactor: {lrr: 1}\n")
    command("--config-dir", ".", "--config-name", "mine").refused("actor.lrr")


def test_running_out_of_memory_names_what_to_lower(command, base):
    result = command(*base, f"algorithm.loss={USER_CODE}:greedy_loss")
    assert result.code == 1
    assert "memory.device_gb" in result.stderr


def test_the_docs_list_every_key():
    assert markdown_tables() in (ROOT / "docs" / "config.md").read_text(), "run scripts/update_docs.py"


def test_odd_and_relative_paths_work_and_the_same_command_resumes(command, script_command, base, tmp_path):
    tiny.write_jsonl(tmp_path / "é,x.jsonl", tiny.rows())
    tiny.write_jsonl(tmp_path / "données (1).jsonl", tiny.rows(2))
    (tmp_path / "trainer.py").write_text("def length(response):\n    return len(response) + 1\n")
    val_files = "data.val_files=données (1).jsonl"
    settings = [*base, 'data.train_files="é,x.jsonl"', val_files, "reward.function=trainer.py:length"]

    summary = command(*settings, "reward.processes=1").succeeded().stdout
    (folder,) = (tmp_path / "runs").iterdir()
    assert "before training" in summary
    assert summary.count("after: ") == 2
    assert f"Model: {folder}/model" in summary

    command(*settings, "trainer.steps=4").succeeded()
    assert series(RunFolder(folder), "step") == [0, 1, 2, 3, 4]

    result = script_command(evaluate, f"model.path={folder}/model", val_files, "trainer.output_dir=eval").succeeded()
    assert "%" in result.stdout
    assert json.loads((tmp_path / "eval" / "evaluation.json").read_text())["rows"] == 2


def test_fetch_says_where_the_model_is(script_command, base, model_dir):
    assert str(model_dir) in script_command(fetch, *base).succeeded().stdout


def test_multirun_gives_each_job_a_resumable_folder(command, base, train, tmp_path):
    for steps in (2, 3):
        command("-m", *base, "trainer.seed=1,2", f"trainer.steps={steps}", "trainer.output_dir=sweep").succeeded()
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]
    first, second = map(RunFolder, sorted((tmp_path / "sweep").iterdir()))
    assert series(first, "actor/loss") != series(second, "actor/loss")
    assert_same_weights(second, train("trainer.seed=2"))


def count_policies():
    return sum(issubclass(type(thing), Policy) for thing in gc.get_objects())


def test_each_job_of_a_multirun_frees_its_model(command, base):
    gc.collect()
    before = count_policies()
    command("-m", *base, "trainer.seed=1,2", "actor.gradient_checkpointing=true", "model.dtype=bfloat16")
    assert count_policies() == before


def tiny_overrides(recipe, folder):
    """Return the overrides that make a recipe fit a test. The tiny agent's tokens are bytes, so it needs many."""
    if recipe == "between":
        return ["trainer.minutes=null", "reward.function=task"]
    if recipe == "linear_algebra":
        return [
            f"model.path={tiny_agent.save_model(folder / 'tiny')}",
            "trainer.steps=1",
            "data.train_files=generated:linear_algebra:13",
            "data.val_files=generated:linear_algebra:2",
            "rollout.max_new_tokens=null",
            "tools.max_turns=4",
            "tools.max_turn_tokens=300",
        ]
    if recipe.startswith("gsm8k"):
        rows = [{"question": f"{n} + 1?", "answer": f"Add.\n{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(4)]
        return [
            f"model.path={tiny_agent.save_model(folder / 'tiny')}",
            "trainer.steps=1",
            f"data.train_files={tiny.write_jsonl(folder / 'gsm8k.jsonl', rows)}",
            "data.val_files=null",
            "data.prompts_per_step=2",
            "rollout.max_new_tokens=80",
            "algorithm=orarl",  # A random model gives GRPO nothing to learn from.
        ]
    if recipe == "maze":
        return [
            f"model.path={tiny_agent.save_model(folder / 'tiny')}",
            "trainer.steps=1",
            "data.train_files=examples/maze.jsonl",
            "data.val_files=null",
            "rollout.max_new_tokens=null",
            "tools.max_turn_tokens=80",
        ]
    if recipe == "directory":
        return [
            f"model.path={tiny_agent.save_model(folder / 'tiny')}",
            "data.train_files=examples/directory.jsonl",
            "data.val_files=null",
            "data.val_share=0",
            "rollout.max_new_tokens=400",
            "trainer.minutes=null",
            "trainer.steps=1",
        ]
    if recipe.startswith(("video", "paper")):
        return [
            f"model.path={tiny_vision.save_model(folder / 'tiny', 'qwen3_5')}",
            "trainer.steps=1",
            "data.train_files=generated:shapes:6",
            "data.val_files=null",
            "data.prompts_per_step=2",
            "media.max_pixels=4096",
            "workers=local",
            "rollout=transformers",
            "rollout.max_new_tokens=10",
        ]
    return []


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "examples").glob("*.yaml")))
def test_every_recipe_trains(command, base, recipe, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    overrides = [*without_method(base), *tiny_overrides(recipe, tmp_path), f"trainer.output_dir={tmp_path}"]
    command(f"examples/{recipe}.yaml", *overrides).succeeded()
    assert min(series(RunFolder(tmp_path), "actor/grad_norm")) > 0


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="the recipes name vLLM")
@pytest.mark.parametrize(("size", "lr", "max_prompt_tokens"), [("4b", 2e-6, 16384), ("9b", 1e-6, 24576)])
def test_the_papers_sbatch_files_compose_its_settings(size, lr, max_prompt_tokens, monkeypatch):
    monkeypatch.chdir(ROOT)
    last_line = (ROOT / "examples" / "slurm" / f"paper_{size}.sbatch").read_text().splitlines()[-1]
    words = last_line.split()[4:-1]  # between `exec orarl slurm` and "$@"
    monkeypatch.setattr(sys, "argv", ["orarl", *on_ray([*words, "data.train_files=train.jsonl"])])
    configs = []
    run_command(configs.append, "")

    (config,) = configs
    assert config.actor.lr == lr
    assert config.data.max_prompt_tokens == max_prompt_tokens
    assert config.rollout.top_p == 0.85
    assert config.workers.name == "ray"
    assert config.rollout.name == "vllm"
    assert not config.maxent.active


def test_the_example_reward_trains(train):
    run = train(f"reward.function={ROOT}/examples/my_reward.py:similarity")
    assert 0 < series(run, "reward/mean")[0] < 1


def is_saving_another_checkpoint(run):
    return run.checkpoints.steps() and any(run.checkpoints.folder.glob("step_??????.partial/tensors"))


@pytest.mark.slow
@pytest.mark.parametrize("max_staleness", [0, 2])
def test_a_kill_during_a_save_resumes_from_the_last_whole_checkpoint(base, train, tmp_path, max_staleness):
    settings = ["trainer.steps=30", "trainer.save_every=1", "trainer.keep_last=1", "data.val_files=null"]
    settings.append(f"rollout.max_staleness={max_staleness}")
    run = RunFolder(tmp_path / "run")
    arguments = [sys.executable, "-m", "orarl.main", *base, *settings, f"trainer.output_dir={run.path}"]
    process = subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"})
    while not is_saving_another_checkpoint(run):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    process.wait()

    resumed = train(*settings, folder="run")
    unbroken = train(*settings)
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["step_000030"]
    assert untimed(resumed) == untimed(unbroken)
    assert_same_weights(resumed, unbroken)
