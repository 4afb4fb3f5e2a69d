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
from orarl.config.schema import KEYS
from orarl.slurm import on_ray
from orarl.trainer.run.folder import RunFolder
from orarl.workers import worker
from orarl.workers.model.policy import Policy
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import ROOT, USER_CODE, assert_same_weights, series, untimed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.sft_steps=1.5", "is not a number of steps, or auto"),
        ("trainer.sft_steps=5 trainer.steps=5", "is all of trainer.steps=5"),
        ("algorithm=sft trainer.sft_steps=1", "is supervised throughout"),
        ("algorithm=sft teacher.coef=1", "A teacher scores samples"),
        ("actor.importance_bounds=[2,5]", "a number below 1 and one above it"),
        ("trainer.step=5", "no setting trainer.step. Did you mean trainer.steps?"),
        ("+typo=1", "no setting typo"),
        ("+actor.typo=1", "no setting actor.typo"),
        ("lr=1", "Did you mean actor.lr"),
        ("algorithm=ppo", "algorithm=ppo is not one of "),
        ("actor=5", "actor"),
        ("trainer.steps=many", "trainer.steps: Value 'many'"),
        ("trainer.steps", "trainer.steps"),
        ("trainer.steps=0", "trainer.steps=0 is out of range. Use a value at least 1"),
        ("actor.lr=nan", "actor.lr=nan is not allowed"),
        ("model.dtype=fp16", "model.dtype=fp16 is not one of auto"),
        ("rollout.n=1", "rollout.n=1 leaves nothing to compare"),
        ("rollout.n=3", "keeps only the oracle"),
        ("rollout.temperature=0", "rollout.temperature=0.0 is out of range"),
        ("algorithm.selection_positive_quota=2 algorithm.selection_negative_quota=2", "must sum to 3"),
        ("trainer.epochs=2", "both set the length"),
        ("workers.world_size=2", "Add workers=ray"),
        ("workers=ray workers.world_size=3", "does not divide over workers.world_size=3. Use 3 or 6."),
        ("maxent.kl_target=1 maxent.kl_horizon=1 maxent.kl_ctl_step_size=1", "can never move"),
        ("maxent.target_entropy_start=0.5", "Set both"),
        ("algorithm=sft maxent.enabled=true", "needs the stage maxent"),
        ("algorithm=grpo algorithm.group_by=run", "needs a stage of your own"),
        ("algorithm.stages=[advantage,maxent,selektion]", "Did you mean selection?"),
        ("algorithm.loss=pop", "algorithm.loss=pop is unknown"),
        (f"algorithm.loss={USER_CODE}:nan_loss algorithm.loss_args.x=1", "does not fit nan_loss"),
        ("model.freeze=[layer.0]", "'layer.0' matches no module"),
        ("model.lora_rank=2 model.lora_targets=[qproj]", "'qproj' is not a linear module"),
        ("data.task=qa", "data.task=qa is not one of"),
        ("data.train_files=missing.jsonl", "there is no file"),
        ("data.train_files=é,x.jsonl", "Quote each value twice"),
        ("data.train_files=a.jsonl,b.jsonl", "Ambiguous value"),
        ("model.path=./missing", "there is no such folder"),
        ("model.path=.", "has no config.json"),
        ("model.path=nobody/nothing", "python -m orarl.fetch model.path=nobody/nothing"),
        ("reward.function=missing.py:f", "there is no file"),
        (f"reward.function={ROOT}/tests/user_rewards.py:nativ", "Did you mean native?"),
        ("trainer.trackers=comet", "there is no tracker comet"),
        ("sampler=mixture", "has neither a level nor tool_calls"),
        ("sampler.fraction_at_start=0.5", "does nothing with sampler=shuffle"),
        ("data.train_files=generated:matrices", "with one of timelines"),
        ("workers=ray workers.sampler_ranks=1 actor.importance_cap=0", "needs importance weights"),
        ("--config-name missing", "no such .yaml or .yml file"),
        ("model.lora_rank=2 reference.kl_loss_coef=1 reference.ema=true", "cannot work with model.lora_rank"),
        ("sampler=unlock sampler.task_ids=[1]", "both decide what is drawn"),
        ("algorithm=grpo algorithm.name=sft", "each choose the algorithm"),
        ("trainer.export=4", "past the run's 3 steps"),
        ("data.min_oracle_reward=high", "not a number, auto or null"),
        ("data.oracle_template={{answer", "is not Jinja text"),
        ("data.oracle_template={{answr}}", "'answr' is undefined"),
        ("reward.verdict=corect", "reward.verdict=corect is not one of"),
    ],
)
def test_bad_input_gets_one_message_before_a_model_loads(command, base, arguments, message, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "load_weights", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, _, errors = command(*base, *arguments.split())
    assert code == 2 and message in errors and errors.count("Error:") == 1 and "Traceback" not in errors
    assert "HYDRA" not in errors and not list(tmp_path.iterdir())


def test_a_dry_run_shows_the_plan_and_needs_no_weights(command, base, model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = *base, "model.path=light", "trainer.dry_run=true", "data.max_prompt_tokens=20"
    code, output, errors = command(*settings)
    assert code == 0 and [path.name for path in tmp_path.iterdir()] == ["light"]
    assert "9 of 12 kept" in errors and "3 dropped: prompt longer than data.max_prompt_tokens=20" in errors
    row = tiny.rows()[0]
    assert f"user {row['prompt']} <eot> assistant\n\nIts oracle:\n{row['answer']} <eot>" in output
    assert "Plan: 3 steps of 4 prompts x 8 samples of at most 6 tokens, which is 1.33 epochs" in output
    assert output.splitlines()[1].split() == ["prompts", "9", "7", "12", "17", "17"]
    (tmp_path / "own.py").write_text("def score(response, answer):\n    return {answer: 1}[response]")
    code, output, _ = command(*settings, "reward.function=own.py:score")
    assert code == 0 and "raised KeyError" in output and "Oracles: 9 of 9 records have one." in errors


def test_a_models_own_code_runs_only_when_asked_for(command, base, model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model_dir, tmp_path / "own")
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    code = "from transformers import LlamaConfig, LlamaForCausalLM\nopen('ran', 'w').close()\n"
    code += "class Own(LlamaConfig): model_type = 'own'\nclass Model(LlamaForCausalLM): config_class = Own"
    (folder / "own.py").write_text(code)
    code, _, errors = command(*base, "model.path=own", "trainer.dry_run=true")
    assert code == 2 and "model.trust_remote_code=true" in errors and not (tmp_path / "ran").exists()
    assert command(*base, "model.path=own", "trainer.dry_run=true", "model.trust_remote_code=true")[0] == 0
    assert (tmp_path / "ran").exists()


def test_a_group_of_the_users_own_is_composed_and_checked(command, base, tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    top = "# @package _global_\ndefaults:\n  - override /algorithm: grpo\n"
    (tmp_path / "conf" / "experiment" / "small.yaml").write_text(top + "rollout: {n: 3}")
    (tmp_path / "conf" / "experiment" / "typo.yaml").write_text(top + "rollout: {nn: 3}")
    code, output, _ = command("--config-dir", "conf", *base, "trainer.dry_run=true", "+experiment=small")
    assert code == 0 and "x 3 samples" in output and "oracle" not in output
    for word, cause in (("+experiment=typo", "no setting rollout.nn"), ("+experimnet=small", "no setting experimnet")):
        code, _, errors = command("--config-dir", "conf", *base, word)
        assert code == 2 and cause in errors


def test_an_entropy_target_in_nats_is_refused_with_the_conversion(command):
    assert "divide nats by ln K" in command("maxent.target_entropy=1.05")[2]


def test_a_typo_in_a_recipe_is_refused(command, tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nactor: {lrr: 1}\n")
    code, _, errors = command("--config-dir", ".", "--config-name", "mine")
    assert code == 2 and "no setting actor.lrr" in errors


def test_running_out_of_memory_names_what_to_lower(command, base):
    code, _, errors = command(*base, f"algorithm.loss={USER_CODE}:greedy_loss")
    assert code == 1 and "Set memory.device_gb" in errors


def test_help_and_the_docs_list_every_key(command):
    code, output, _ = command("--help")
    assert code == 0 and all(f"  {key}=" in output for key in KEYS if not key.endswith(".name"))
    assert markdown_tables() in (ROOT / "docs" / "config.md").read_text(), "run scripts/update_docs.py"


def test_odd_and_relative_paths_work_and_the_same_command_resumes(command, base, tmp_path):
    tiny.write_jsonl(tmp_path / "é,x.jsonl", tiny.rows())
    tiny.write_jsonl(tmp_path / "données (1).jsonl", tiny.rows(2))
    (tmp_path / "trainer.py").write_text("def length(response):\n    return len(response) + 1\n")
    arguments = *base, 'data.train_files="é,x.jsonl"', "data.val_files=données (1).jsonl"
    code, output, _ = command(*arguments, "reward.function=trainer.py:length", "reward.processes=1")
    (folder,) = (tmp_path / "runs").iterdir()
    assert code == 0 and "before training" in output and output.count("after: ") == 2 and f"{folder}/model" in output
    assert command(*arguments, "reward.function=trainer.py:length", "trainer.steps=4")[0] == 0
    assert series(RunFolder(folder), "step") == [0, 1, 2, 3, 4]

    code, output, _ = command(f"model.path={folder}/model", *arguments[-1:], "trainer.output_dir=eval", module=evaluate)
    assert code == 0 and "%" in output and json.loads((tmp_path / "eval" / "evaluation.json").read_text())["rows"] == 2
    assert command(*base, module=fetch)[0] == 0


def test_multirun_gives_each_job_a_resumable_folder(command, base, train, tmp_path):
    for steps in (2, 3):
        assert command("-m", *base, "trainer.seed=1,2", f"trainer.steps={steps}", "trainer.output_dir=sweep")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]
    first, second = map(RunFolder, sorted((tmp_path / "sweep").iterdir()))
    assert series(first, "actor/loss") != series(second, "actor/loss")
    assert_same_weights(second, train("trainer.seed=2"))


def test_a_job_frees_its_model(command, base):
    gc.collect()
    before = sum(issubclass(type(thing), Policy) for thing in gc.get_objects())
    command("-m", *base, "trainer.seed=1,2", "actor.gradient_checkpointing=true", "model.dtype=bfloat16")
    assert sum(issubclass(type(thing), Policy) for thing in gc.get_objects()) == before


@pytest.mark.parametrize("recipe", sorted(path.stem for path in (ROOT / "examples").glob("*.yaml")))
def test_every_recipe_trains(command, base, recipe, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    own = []
    if recipe == "linear_algebra":
        own = [f"model.path={tiny_agent.save_model(tmp_path / 'tiny')}", "trainer.steps=1", "tools.max_turns=4"]
        own += ["data.train_files=generated:linear_algebra:13", "data.val_files=generated:linear_algebra:2"]
        own += ["rollout.max_new_tokens=null", "tools.max_turn_tokens=300"]  # this model's tokens are bytes
    elif recipe.startswith("gsm8k"):
        rows = [{"question": f"{n} + 1?", "answer": f"Add.\n{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(4)]
        own = [f"model.path={tiny_agent.save_model(tmp_path / 'tiny')}", "trainer.steps=1", "data.val_files=null"]
        own += [f"data.train_files={tiny.write_jsonl(tmp_path / 'gsm8k.jsonl', rows)}", "rollout.max_new_tokens=80"]
        own += ["algorithm=orarl", "data.prompts_per_step=2"]  # a random model gives GRPO nothing to learn from
    elif recipe == "maze":
        own = [f"model.path={tiny_agent.save_model(tmp_path / 'tiny')}", "trainer.steps=1", "tools.max_turn_tokens=80"]
        own += ["data.train_files=examples/maze.jsonl", "data.val_files=null", "rollout.max_new_tokens=null"]
    elif recipe.startswith(("video", "paper")):
        own = [f"model.path={tiny_vision.save_model(tmp_path / 'tiny', 'qwen3_5')}", "data.prompts_per_step=2"]
        own += ["data.train_files=generated:shapes:6", "data.val_files=null", "workers=local", "rollout=transformers"]
        own += ["trainer.steps=1", "media.max_pixels=4096", "rollout.max_new_tokens=10"]
    arguments = "--config-dir", "examples", "--config-name", recipe, *base, *own, f"trainer.output_dir={tmp_path}"
    code, _, errors = command(*arguments)
    assert code == 0, errors
    assert min(series(RunFolder(tmp_path), "actor/grad_norm")) > 0


@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="the recipes name vLLM")
@pytest.mark.parametrize(("size", "lr", "prompt"), [("4b", 2e-6, 16384), ("9b", 1e-6, 24576)])
def test_the_papers_sbatch_files_compose_its_settings(size, lr, prompt, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = (ROOT / "examples" / "slurm" / f"paper_{size}.sbatch").read_text().splitlines()[-1].split()[4:-1]
    monkeypatch.setattr(sys, "argv", ["orarl", *on_ray([*words, "data.train_files=train.jsonl"])])
    composed = []
    run_command(composed.append, "")
    (config,) = composed
    assert (config.actor.lr, config.data.max_prompt_tokens, config.rollout.top_p) == (lr, prompt, 0.85)
    assert (config.workers.name, config.rollout.name, config.maxent.active) == ("ray", "vllm", False)


def test_the_example_reward_trains(train):
    assert 0 < series(train(f"reward.function={ROOT}/examples/my_reward.py:similarity"), "reward/mean")[0] < 1


@pytest.mark.slow
def test_a_kill_during_a_save_resumes_from_the_last_whole_checkpoint(base, train, tmp_path):
    settings = ["trainer.steps=30", "trainer.save_every=1", "trainer.keep_last=1", "data.val_files=null"]
    run = RunFolder(tmp_path / "run")
    process = subprocess.Popen([sys.executable, "-m", "orarl.main", *base, *settings, f"trainer.output_dir={run.path}"],
                               env=os.environ | {"OMP_NUM_THREADS": "1"})  # fmt: skip
    while not (run.checkpoints.steps() and list(run.checkpoints.folder.glob("step_??????.partial/tensors"))):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    process.wait()
    resumed, unbroken = train(*settings, folder="run"), train(*settings)
    assert [path.name for path in run.checkpoints.folder.iterdir()] == ["step_000030"]
    assert untimed(resumed) == untimed(unbroken)
    assert_same_weights(resumed, unbroken)
