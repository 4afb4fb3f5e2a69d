"""A made-up key, given in each way that a user might, is in nothing that we write or print."""

import json

import pytest

from orarl import evaluate, plugins, redaction, report
from orarl.tools.functions import exception_result, result_of
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny_agent
from tests.helpers.runs import series

KEY = "Zq7madeUp4TestsOnly9x"
NEW_KEY = "Yp3alsoMadeUp8Never2w"
# A reward and a tool that quote every key that they can see in their errors. No request is ever made.
LEAKY_CODE = '''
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
# Each way to give a key returns the command's arguments and the environment variables for it.
WAYS = {
    "typed": lambda key: ([f"reward.kwargs.api_key={key}"], {}),
    "interpolated": lambda key: (["reward.kwargs.judge=${oc.env:WHATEVER}"], {"WHATEVER": key}),
    "header": lambda key: ([f"reward.kwargs.headers={{Authorization:'Bearer {key}'}}"], {}),
    "url_query": lambda key: ([f"reward.kwargs.url='http://judge.invalid/v1?key={key}&n=1'"], {}),
    "url_password": lambda key: ([f"reward.kwargs.url='http://me:{key}@judge.invalid'"], {}),
    "list": lambda key: ([f"reward.kwargs.tokens=[{key},other]"], {}),
    "recipe": lambda key: (["--config-dir=.", "--config-name=mine"], {}),
    "environment": lambda key: ([], {"JUDGE_TOKEN": key}),
    "code": lambda key: ([], {}),
}
# Here no name says that the value is a key, so the run records a new value as a change.
UNNAMED_WAYS = ("code", "interpolated")


def find_leaks(folder, *results):
    """List the files in the folder, and the outputs of these commands, that hold even the start of a key."""
    contents = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for index, result in enumerate(results):
        contents[f"command {index}"] = (result.stdout + result.stderr).encode()
    return [name for name, data in contents.items() if KEY[:10].encode() in data or NEW_KEY[:10].encode() in data]


@pytest.mark.parametrize("way", WAYS)
def test_a_key_is_nowhere_and_the_run_resumes_with_a_new_one(command, script_command, base, tmp_path, monkeypatch, way):
    agent_settings = tiny_agent.settings(tmp_path, tiny_agent.save_model(tmp_path / "agent"))
    results = []
    for steps, key in enumerate((KEY, NEW_KEY), start=1):
        # Each command starts as a new process would: it imports the code anew, and knows no secret.
        monkeypatch.setattr(redaction, "_known", set())
        code_file = tmp_path / f"code{steps}" / "leaky.py"
        code_file.parent.mkdir()
        code_file.write_text(LEAKY_CODE.format(constant=key if way == "code" else "none"))
        (tmp_path / "mine.yaml").write_text(f"reward: {{kwargs: {{apiKey: {key}}}}}")
        arguments, environment = WAYS[way](key)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        arguments += [*base, *agent_settings]
        arguments += [f"reward.function={code_file}:score", f"tools.functions={code_file}:echo", "tools.processes=0"]
        results.append(command(*arguments, f"trainer.steps={steps}", "trainer.output_dir=out/run").succeeded())

    run = RunFolder(tmp_path / "out" / "run")
    assert series(run, "step") == [0, 1, 2]
    assert bool(run.changes()) == (way in UNNAMED_WAYS)
    assert any(redaction.HIDDEN in result.stdout + result.stderr for result in results)

    results.append(script_command(evaluate, *arguments, "model.path=out/run/model", "trainer.output_dir=out/eval"))
    results.append(script_command(report, "out/run").succeeded())
    assert find_leaks(tmp_path / "out", *results) == []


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
    result = command(*base, argument)
    result.refused()
    assert find_leaks(tmp_path, result) == []


def test_a_traceback_quotes_no_key_and_the_default_folder_does_not_depend_on_it(command, base, tmp_path):
    (tmp_path / "mine.py").write_text("def stage(data, token):\n    raise ValueError(token)\n")
    stages = "algorithm.stages=[advantage,maxent,mine.py:stage]"
    for key in (KEY, NEW_KEY):
        result = command(*base, stages, f"algorithm.stage_args.stage.token={key}")
        assert result.code == 1
        assert "ValueError: <hidden>" in result.stderr
        assert find_leaks(tmp_path / "runs", result) == []
    assert len(list((tmp_path / "runs").iterdir())) == 1


def test_a_stored_config_reads_a_key_from_its_variable_or_asks_for_it(command, base, tmp_path, monkeypatch):
    reward_code = f"def score(response, answer, key, token):\n    return {{{KEY!r}: 1}}[key] * (response == answer)"
    (tmp_path / "mine.py").write_text(reward_code)
    monkeypatch.setenv("MINE", KEY)
    from_variable = "reward.kwargs.key=${oc.env:MINE}"
    typed = f"reward.kwargs.token={NEW_KEY}"
    command(*base, "reward.function=mine.py:score", from_variable, typed, "trainer.output_dir=run").succeeded()

    repeat = ["--config-dir", "run", "trainer.output_dir=again"]
    command(*repeat).refused("reward.kwargs", redaction.HIDDEN)
    command(*repeat, typed).succeeded()


def test_no_tracker_is_given_a_key(command, base, tmp_path, monkeypatch):
    import wandb

    (tmp_path / "mine.py").write_text("def score(response, answer, api_key):\n    return response == answer")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    reward = ["reward.function=mine.py:score", f"reward.kwargs.api_key={KEY}"]
    try:
        result = command(*base, *reward, "trainer.trackers=[wandb,mlflow,tensorboard]", "trainer.output_dir=run")
    finally:
        wandb.teardown()
    result.succeeded()
    assert list(tmp_path.glob("run/wandb/*/*.wandb"))
    assert find_leaks(tmp_path, result) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"answer_key": "ground_truth"},
        {"max_tokens": 12345678},
        {"eos_token": "<|end_of_text|>"},
        {"secret_word": "banana"},
        {"model": "Qwen/Qwen3-4B-Instruct-2507"},
        {"url": "http://127.0.0.1:8000/v1?n=1"},
        {"style": "Bearer of bad news"},
    ],
)
def test_ordinary_arguments_are_left_alone(settings):
    redaction.register_setting(settings)
    assert redaction.hide(settings) == settings
    assert redaction.redact(json.dumps(settings)) == json.dumps(settings)


def test_a_constant_in_a_tools_code_is_not_taken_for_a_secret(tmp_path):
    (tmp_path / "game.py").write_text(f"PASSWORD = {KEY!r}\ndef tell():\n    return PASSWORD\n")
    tell = plugins.load(f"{tmp_path}/game.py:tell", "tools.functions")
    assert result_of(tell()).text == KEY
    assert redaction.redact(KEY) == KEY


def test_the_model_reads_what_a_tool_gives_even_if_it_is_a_secret():
    redaction.register_setting(KEY, "api_key")
    assert result_of(KEY).text == KEY
    assert exception_result(ValueError(KEY)).text == f"Error: {KEY}"


@pytest.mark.parametrize("text", ["Basic pay-as-you-go", "Never give out sk-1234567890abcdef", f"Say api_key: {KEY}"])
def test_a_prompt_is_saved_as_written(text):
    redaction.register_setting(KEY, "api_key")
    assert redaction.hide(text) == text
    assert redaction.hide({"data.system_prompt": text}) == {"data.system_prompt": text}


def test_a_fingerprint_follows_a_variable_under_a_plain_name_but_not_a_key(monkeypatch):
    monkeypatch.setenv("JUDGE", "judge-model-7b")
    redaction.register_variable("JUDGE")
    arguments = {"judge": "judge-model-7b", "api_key": KEY}
    assert redaction.hide_named(arguments) == {"judge": "judge-model-7b", "api_key": redaction.HIDDEN}
    assert redaction.hide(arguments) == {"judge": redaction.HIDDEN, "api_key": redaction.HIDDEN}
