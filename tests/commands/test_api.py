"""The Python API: the same runs as the commands', from any records and rewards, in a process that is left as it was."""

import asyncio
import json
import logging
import os
import random
import re
import signal
import subprocess
import sys
import threading

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import orarl
from orarl.tasks import Task
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny, tiny_agent, tiny_vision
from tests.helpers.runs import ROOT, assert_same_weights, responses, rewards, series, untimed

SETTINGS = {"rollout.max_new_tokens": 6, "reward.processes": 0, "actor.lr": 1e-2, "trainer.steps": 3}
SETTINGS |= {"model.dtype": "float32", "trainer.export": "last", "validation.allow_overlap": True}


@pytest.fixture
def call(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(train=None, val=None, settings=None, **options):
        train, val = tiny.rows() if train is None else train, tiny.rows(7) if val is None else val
        options.setdefault("algorithm", "orarl")
        return orarl.train(model_dir, train, val, settings=SETTINGS | (settings or {}), **options)

    return run


def assert_same(run, command):
    assert untimed(RunFolder(run.path)) == untimed(command)
    assert_same_weights(run, command)


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list, pd.DataFrame])
def test_records_of_any_form_give_the_commands_run_and_resume(call, train, form, tmp_path):
    first = call(form(tiny.rows()), form(tiny.rows(7)), {"trainer.steps": 2})
    run = call(form(tiny.rows()), form(tiny.rows(7)))
    assert run.path == first.path
    assert run.path.parent == tmp_path / "runs"
    assert_same(run, train("trainer.val_every=2"))
    assert run.score == run.metrics[-1]["val/score"]
    assert (run.model / "model.safetensors").is_file()
    with pytest.raises(orarl.InputError, match="the training rows changed"):
        call(form(tiny.rows(11)), output_dir=run.path)


def test_empty_cells_and_pictures(tmp_path):
    picture = Image.new("RGB", (64, 64), "red")
    table = pd.DataFrame([{"prompt": "?", "answer": "a", "image": picture}, {"prompt": "!", "answer": "b", "level": 1}])
    model = tiny_vision.save_model(tmp_path / "model", "qwen3_vl")
    settings = SETTINGS | {"trainer.steps": 1, "data.prompts_per_step": 2}
    run = orarl.train(model, table, task="extractive_qa", output_dir=tmp_path / "run", settings=settings)
    lines = (run.path / "samples" / "train_step_000001.jsonl").read_text().splitlines()
    assert sorted(len(json.loads(line)["media"]) for line in lines) == [0, 1]
    assert run.report().is_file()


def test_a_closure_is_a_reward_in_other_processes_and_a_changed_one_is_noticed(call, train):
    def make(modulus):
        return lambda response, answer: 1.0 if response == answer else sum(response.encode()) % modulus / 100

    run = call(reward=make(97), output_dir="run", settings={"reward.processes": 1})
    assert_same(run, train(rewards("spread")))
    assert call(reward=make(97), output_dir="run").score == run.score
    with pytest.raises(orarl.InputError, match="the reward's code changed"):
        call(reward=make(89), output_dir="run")
    with pytest.raises(orarl.InputError, match="was an object in a Python call"):
        orarl.score(run.model, tiny.rows(7))
    assert orarl.score(run.model, tiny.rows(7), reward=make(97))["score"] == run.score
    resumed = call(reward=make(89), output_dir="run", resume=True, settings={"trainer.steps": 4})
    assert resumed.metrics[-1]["step"] == 4


def test_other_parts_may_be_objects_too(call, train):
    class Same(Task):
        def score(self, response, record):
            return {"overall": 1.0 if response == record.answer else sum(response.encode()) % 97 / 100}

    records = [{"prompt": record["prompt"], "answer": record["answer"]} for record in tiny.rows()]
    settings = {"algorithm.estimator": lambda rewards: rewards - rewards.mean(), "reward.processes": 1}
    run = call(records, records, settings, task=Same, algorithm="grpo")
    assert_same_weights(run, train(rewards("spread"), "algorithm=grpo", "algorithm.scale_rewards=false"))


def test_two_tools_of_one_name_in_two_calls(tmp_path):
    model, results = tiny_agent.save_model(tmp_path / "agent"), []
    for word in ("one", "two"):

        def echo(times: int, word: str = word) -> str:
            """Say a word."""
            return word

        record = {"prompt": "Go", "answer": "ho", "tool_calls": [{"name": "echo", "arguments": {"times": 1}}]}
        settings = {"tools.functions": [echo], "trainer.steps": 1, "rollout.max_new_tokens": 120, "rollout.n": 4}
        run = orarl.train(model, [record], task="extractive_qa", output_dir=tmp_path / word, settings=settings)
        results.append(f'"result": "{word}"' in (run.path / "samples" / "train_step_000001.jsonl").read_text())
    assert results == [True, True]


def test_score_and_generate_answer_as_validation_did(call, tmp_path):
    run = call(output_dir="run")
    result = orarl.score(run.model, tiny.rows(7), output_dir="eval")
    assert result == json.loads((tmp_path / "eval" / "evaluation.json").read_text())
    assert result["score"] == run.score
    lines = list(map(json.loads, (run.path / "samples" / "val_step_000003.jsonl").read_text().splitlines()))
    prompts = [lines[0]["prompt"], [{"role": "user", "content": lines[1]["prompt"]}], {"question": lines[2]["prompt"]}]
    assert orarl.generate(run.model, prompts) == [line["response"] for line in lines[:3]]
    assert "val/score" in orarl.Run("run").report().read_text()


def state():
    loggers = [logging.getLogger(name) for name in ("", "orarl", "huggingface_hub", "transformers")]
    return [
        *(dict(os.environ), list(sys.path), [signal.getsignal(number) for number in signal.Signals]),
        [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        *(torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
        *(random.getstate(), np.random.get_state()[1].tolist()),
    ]


def test_it_works_twice_inside_an_event_loop_and_leaves_the_process_as_it_was(call):
    async def judge(response, answer):
        await asyncio.sleep(0)
        return 1.0 if response == answer else len(response) / 99

    async def twice():
        before = state()
        runs = [call(reward=judge, output_dir=name) for name in "ab"]
        assert state() == before
        return runs

    with torch.no_grad():
        first, second = asyncio.run(twice())
    assert_same(first, RunFolder(second.path))
    assert min(series(RunFolder(first.path), "actor/grad_norm")) > 0


def test_ctrl_c_saves_and_is_a_keyboard_interrupt(call):
    def interrupt(data):
        signal.raise_signal(signal.SIGINT)
        return data, {}

    with pytest.raises(KeyboardInterrupt):
        call(output_dir="run", settings={"algorithm.stages": ["advantage", "maxent", interrupt]})
    assert RunFolder(orarl.Run("run").path).checkpoints.steps() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"trainer.step": 1}}, "Did you mean trainer.steps"),
        ({"settings": {"trainer.steps": "many"}}, "trainer.steps: Value 'many'"),
        ({"settings": {"actor.lr": object()}}, "actor.lr"),
        ({"settings": {"model.path": "x"}}, "both as an argument and in settings"),
        ({"algorithm": "ppo"}, "algorithm=ppo is not one of"),
        ({"train": {"prompt": ["?"]}}, "Give a path, a list of dicts"),
        ({"train": [{"answer": "a"}]}, "train row 1 has no prompt"),
        ({"train": []}, "has no rows"),
        ({"reward": 5}, "neither a name nor a function"),
        ({"reward": lambda response, lock=threading.Lock(): 0, "settings": {"reward.processes": 1}}, "cannot be sent"),  # noqa: B008
    ],
)
def test_bad_input_raises(call, options, message, tmp_path):
    with pytest.raises(orarl.InputError, match=message):
        call(**options)
    assert not list(tmp_path.iterdir())


def test_importing_it_loads_nothing_heavy():
    code = "import sys, orarl; assert not {'torch', 'numpy', 'hydra', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_manuals_example_as_a_plain_script_runs_once_and_equals_the_commands_run(model_dir, train, tmp_path):
    (example,) = re.findall(r"```python\n(import orarl\n.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    for name in ("val", "test"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.rows(7))
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_dir))
    example = example.replace(
        'task="extractive_qa",',
        "reward=lambda response, answer: 1.0 if response == answer else sum(response.encode()) % 97 / 100,",
        1,
    )
    example = example.replace('task="extractive_qa")', 'reward="task")')
    (tmp_path / "script.py").write_text(f"print('started')\nrecords = {tiny.rows()}\n{example}")
    result = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert result.returncode == 0
    assert result.stdout.count("started") == 1
    same = train(
        rewards("spread"),
        "trainer.steps=20",
        "actor.lr=2e-5",
        "rollout.max_new_tokens=null",
        "model.dtype=auto",
        "algorithm=auto",
        "trainer.export=auto",
    )
    assert_same(orarl.Run(tmp_path / "run"), same)


@pytest.mark.slow
def test_the_notebook_runs_and_equals_the_commands_run(tmp_path, command):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("import json; json.dump(records[:8], open('train.json', 'w'))"))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    (tmp_path / "own.py").write_text("def score(response, answer):\n    return float(response.strip() == answer)\n")
    settings = "data.train_files=train.json", "reward.function=own.py:score", "rollout.max_new_tokens=12"
    assert command(*settings, "algorithm=orarl", "trainer.steps=6", "trainer.output_dir=same")[0] == 0
    ours, theirs = RunFolder(tmp_path / "runs" / "notebook"), RunFolder(tmp_path / "same")
    assert [texts for _, texts in responses(ours)] == [texts for _, texts in responses(theirs)]
    assert series(ours, "actor/grad_norm") == pytest.approx(series(theirs, "actor/grad_norm"), rel=1e-3)
