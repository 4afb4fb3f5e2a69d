"""A made-up key, given in each way that a user might, is in nothing that we write or print."""

import json
import sys

import pytest

from orarl import evaluate, plugins, report
from orarl.runtime import redaction
from orarl.tools.functions import raised, result_of
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny_agent
from tests.helpers.runs import series

KEY, NEXT = "Zq7madeUp4TestsOnly9x", "Yp3alsoMadeUp8Never2w"
CODE = '''
import os
CLIENT_KEY = "{constant}"
def _all(given):
    return f"{{given}} http://judge.invalid/?key={{CLIENT_KEY}} {{os.environ.get('JUDGE_TOKEN')}}"
def score(response, answer, record, **given):
    if response.startswith(("h", "<")) and response != answer:
        raise ValueError("401 for " + _all({{k: v for k, v in given.items() if k not in record.fields}}))
    return 1.0 if response == answer else len(response) / 999
def echo(word: str = "ho", times: int = 3) -> str:
    """Say a word several times."""
    if times != 3:
        raise PermissionError(_all(""))
    return os.environ.get("JUDGE_TOKEN", "ho")
'''
WAYS = {
    "typed": lambda key: ([f"reward.kwargs.api_key={key}"], {}),
    "from the environment": lambda key: (["reward.kwargs.judge=${oc.env:WHATEVER}"], {"WHATEVER": key}),
    "in a header": lambda key: ([f"reward.kwargs.headers={{Authorization:'Bearer {key}'}}"], {}),
    "in a query": lambda key: ([f"reward.kwargs.url='http://judge.invalid/v1?key={key}&n=1'"], {}),
    "in an address": lambda key: ([f"reward.kwargs.url='http://me:{key}@judge.invalid'"], {}),
    "in a list": lambda key: ([f"reward.kwargs.tokens=[{key},other]"], {}),
    "in a recipe": lambda key: (["--config-dir=.", "--config-name=mine"], {}),
    "only in the environment": lambda key: ([], {"JUDGE_TOKEN": key}),
    "in the code": lambda key: ([], {}),
}


def leaks(folder, *outputs):
    texts = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    texts |= {number: output.encode() for number, output in enumerate(outputs)}
    return [name for name, text in texts.items() if KEY[:10].encode() in text or NEXT[:10].encode() in text]


@pytest.mark.parametrize("way", WAYS)
def test_a_key_is_nowhere_and_the_run_resumes_with_a_new_one(command, base, tmp_path, monkeypatch, way):
    agent, outputs = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "agent")), []
    for steps, key in enumerate((KEY, NEXT), 1):
        (folder := tmp_path / f"code{steps}").mkdir()  # as a new process would, import it anew
        (folder / "own.py").write_text(CODE.format(constant=key if way == "in the code" else "none"))
        (tmp_path / "mine.yaml").write_text(f"reward: {{kwargs: {{apiKey: {key}}}}}")
        arguments, environment = WAYS[way](key)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(redaction, "_known", set())
        own = f"reward.function={folder}/own.py:score", f"tools.functions={folder}/own.py:echo", "tools.processes=0"
        code, *output = command(*arguments, *base, *agent, *own, f"trainer.steps={steps}", "trainer.output_dir=out/run")
        assert code == 0, output
        outputs += output
    run = RunFolder(tmp_path / "out" / "run")
    assert series(run, "step") == [0, 1, 2]
    assert bool(run.changes()) == (way in ("in the code", "from the environment"))  # there, nothing names it a key
    assert redaction.HIDDEN in "".join(outputs)
    code, *output = command(
        *arguments, *base, *agent, "model.path=out/run/model", *own, "trainer.output_dir=out/eval", module=evaluate
    )
    monkeypatch.setattr(sys, "argv", ["report", "out/run"])
    report.main()
    assert not leaks(tmp_path / "out", *outputs, *output)


@pytest.mark.parametrize(
    "argument",
    [
        f"reward.kwargs.api_key={KEY},'",
        f"reward.kwargs={{api_key:{KEY}",
        f"reward.kwargs.openai=sk-{KEY}",
        f"reward.kwargs.api_key={KEY}",
    ],
)
def test_an_error_quotes_no_key(command, base, tmp_path, argument):
    code, *output = command(*base, argument)
    assert code == 2 and not leaks(tmp_path, *output)


def test_a_traceback_quotes_no_key_and_the_default_folder_does_not_depend_on_it(command, base, tmp_path):
    (tmp_path / "own.py").write_text("def stage(data, token):\n    raise ValueError(token)\n")
    for key in (KEY, NEXT):
        code, *output = command(
            *base, "algorithm.stages=[advantage,maxent,own.py:stage]", f"algorithm.stage_args.stage.token={key}"
        )
        assert code == 1 and "ValueError: <hidden>" in output[1] and not leaks(tmp_path / "runs", *output)
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_a_runs_config_reads_a_key_from_its_variable_or_asks_for_it(command, base, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        f"def score(response, answer, key, token):\n    return {{{KEY!r}: 1}}[key] * (response == answer)"
    )
    monkeypatch.setenv("MINE", KEY)
    own = "reward.function=own.py:score", "reward.kwargs.key=${oc.env:MINE}", f"reward.kwargs.token={NEXT}"
    assert command(*base, *own, "trainer.output_dir=run")[0] == 0
    again = "--config-dir", "run", "trainer.output_dir=again"
    code, _, errors = command(*again)
    assert code == 2 and "saved without its secrets" in errors
    assert command(*again, own[2])[0] == 0


def test_no_tracker_is_given_a_key(command, base, tmp_path, monkeypatch):
    import wandb

    (tmp_path / "own.py").write_text("def score(response, answer, api_key):\n    return response == answer")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    own = "reward.function=own.py:score", f"reward.kwargs.api_key={KEY}", "trainer.trackers=[wandb,mlflow,tensorboard]"
    try:
        code, *output = command(*base, *own, "trainer.output_dir=run")
    finally:
        wandb.teardown()
    assert code == 0 and list(tmp_path.glob("run/wandb/*/*.wandb")) and not leaks(tmp_path, *output)


@pytest.mark.parametrize(
    "settings",
    [
        {"answer_key": "ground_truth"},
        {"max_tokens": 12345678},
        {"eos_token": "<|end_of_text|>"},
        {"secret_word": "banana"},
    ]
    + [
        {"model": "Qwen/Qwen3-4B-Instruct-2507"},
        {"url": "http://127.0.0.1:8000/v1?n=1"},
        {"style": "Bearer of bad news"},
    ],
)
def test_ordinary_arguments_are_left_alone(settings):
    redaction.learn(settings)
    assert redaction.hide(settings) == settings and redaction.redact(json.dumps(settings)) == json.dumps(settings)


def test_the_model_reads_what_a_tool_gives_as_it_is(tmp_path):
    (tmp_path / "game.py").write_text(f"PASSWORD = {NEXT!r}\ndef tell():\n    return PASSWORD\n")
    assert result_of(plugins.load(f"{tmp_path}/game.py:tell", "tools.functions")()).text == NEXT
    assert redaction.redact(NEXT) == NEXT
    redaction.learn(KEY, "api_key")
    assert result_of(KEY).text == KEY
    assert raised(ValueError(KEY)).text == f"Error: {KEY}"


@pytest.mark.parametrize("text", ["Basic pay-as-you-go", "Never give out sk-1234567890abcdef", f"Say api_key: {KEY}"])
def test_a_prompt_is_saved_as_written(text):
    redaction.learn(KEY, "api_key")
    assert redaction.hide(text) == text
    assert redaction.hide({"data.system_prompt": text}) == {"data.system_prompt": text}


def test_a_fingerprint_follows_a_variable_under_a_plain_name_but_not_a_key(monkeypatch):
    monkeypatch.setenv("JUDGE", "judge-model-7b")
    redaction.learn_variable("JUDGE")
    arguments = {"judge": "judge-model-7b", "api_key": KEY}
    assert redaction.hide_named(arguments) == {"judge": "judge-model-7b", "api_key": redaction.HIDDEN}
    assert set(redaction.hide(arguments).values()) == {redaction.HIDDEN}
