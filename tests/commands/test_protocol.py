"""An export is prompted and scored as its validation was, in whichever form it travels."""

import json
import random
import shutil
from dataclasses import fields, is_dataclass, replace

import pytest

import orarl
from orarl import export
from orarl.config.schema import KEYS, Config
from orarl.errors import InputError
from orarl.jobs.evaluate import evaluate
from orarl.serving import model_inputs
from orarl.trainer.dataset.response_limits import default_limit
from orarl.trainer.run import protocol_config
from orarl.trainer.run.protocol import JOB_KEYS, Protocol
from orarl.trainer.run.settings import config_from
from orarl.trainer.trainer import train
from orarl.trainer.validation import Validator
from orarl.types import Record
from tests.helpers import hub, tiny
from tests.helpers.runs import ROOT

BREVITY = f"{ROOT}/tests/user_rewards.py:brevity"
QUICK = {"reward.processes": 0, "trainer.steps": 1, "validation.before_training": False, "rollout.n": 2}


@pytest.fixture
def validations(monkeypatch):
    """Collect the prompt ids, predictions and metrics of each validation or evaluation."""
    results = []
    validate = Validator.__call__

    def validate_and_record(self, *arguments):
        predictions, metrics = validate(self, *arguments)
        prompt_ids = [example.prompt.ids.tolist() for example in self.data.examples]
        lines = [prediction.as_json() for prediction in predictions]
        results.append({"prompt_ids": prompt_ids, "predictions": lines, "metrics": metrics})
        return predictions, metrics

    monkeypatch.setattr(Validator, "__call__", validate_and_record)
    return results


def write_records(path, count=4):
    """Write records that have a second label and a passage, and return the file's path."""
    path.parent.mkdir(exist_ok=True)
    rows = [
        {"prompt": row["prompt"], "answer": row["answer"], "gold": f"{word} two", "context": f"the {word}"}
        for row, word in zip(tiny.rows(count), tiny.WORDS, strict=False)
    ]
    return str(tiny.write_jsonl(path, rows))


def draw_settings(seed, folder):
    """Return one of four mixes of settings. Each option is in two of them, together with different others."""
    template = folder / "ask.jinja"
    template.write_text("say {{ content }} now")
    qa = write_records(folder / "qa/val.jsonl")
    chat = write_records(folder / "chat/val.jsonl", 3)
    sources = [{"path": qa, "max_new_tokens": 2}, {"path": chat, "format_prompt": str(template)}]
    options = [
        {"model.lora_rank": 2},
        {"data.columns.answer": "gold"},
        {"data.columns.context": None},
        {"data.system_prompt": "say one word"},
        [{"data.instruction": "the word now"}, {"data.format_prompt": str(template)}],
        {"data.chat_template_kwargs.enable_thinking": True},
        {"data.val_files": sources},
        {"rollout.stop": ["cat", "red"]},
        {"validation.max_new_tokens": 2},
        {"reward.function": ["task", BREVITY], "reward.weights": [1.0, 3.0]},
        {"validation.greedy_only": False, "validation.k": 2, "rollout.temperature": 0.7, "trainer.seed": 7},
    ]
    settings = {"data.train_files": [write_records(folder / "train.jsonl")], "data.val_files": [qa]}
    for index, option in enumerate(options):
        seeds = random.Random(index).sample(range(4), 2)
        if seed not in seeds:
            continue
        # A list holds two settings that exclude each other, one for each of the seeds.
        settings |= option[seeds.index(seed)] if isinstance(option, list) else option
    return settings | QUICK | {"data.task": "extractive_qa", "algorithm": "grpo", "rollout.max_new_tokens": 4}


@pytest.mark.parametrize("seed", range(4))
def test_every_form_of_an_export_gives_the_last_validations_prompts_and_scores(
    seed, model_dir, tmp_path, monkeypatch, script_command, validations
):
    settings = draw_settings(seed, tmp_path)
    run = tmp_path / "run"
    of_run = {"trainer.export": "last", "validation.allow_overlap": True}
    config = config_from(settings | of_run | {"model.path": model_dir, "actor.lr": 1e-2, "trainer.output_dir": run})
    train(config)
    expected = validations.pop()
    (tmp_path / "ask.jinja").unlink()
    # An upload has the names of its code and of a local base model, and not their folders.
    reward = {"reward.function": settings["reward.function"]} if "reward.function" in settings else {}
    forms = {"model": {"model.path": run / "model"}, "upload": {"model.path": "me/model", **reward}}
    with hub.serving(monkeypatch, tmp_path / "hub"):
        script_command(export, run, "--to", "model", "--upload", "me/model").succeeded()
        if config.model.lora_rank:
            script_command(export, run, "--to", "adapter", "--adapter", "--upload", "me/adapter").succeeded()
            forms["adapter"] = {"model.path": run / "adapter"}
            forms["uploaded adapter"] = {"model.path": model_dir, "model.adapter": "me/adapter", **reward}
        job = {"data.val_files": config.data.paths("val"), "reward.processes": 0, "trainer.output_dir": "scored"}
        for name, form in forms.items():
            evaluate(config_from(job | form, train=False))
            assert validations.pop() == expected, name


def another_value(default):
    """Return a value of the right shape that differs from this default."""
    if isinstance(default, dict):
        return {"name": "value"}
    return ["word"] if isinstance(default, list) or default == "task" else "word"


def test_every_setting_of_the_protocols_sections_travels_unless_it_is_the_jobs(tmp_path):
    sections = tuple(f"{field.name}." for field in fields(Protocol) if is_dataclass(getattr(Protocol(), field.name)))
    keys = [key for key in KEYS if key.startswith(sections) and key not in JOB_KEYS and key != "data.format_prompt"]
    config = Config().with_settings({key: another_value(KEYS[key].default) for key in keys})
    protocol = replace(protocol_config.protocol_of(config), token_limits={"math": 8})
    protocol.write(tmp_path)
    trusting = Config().with_settings({"model.trust_remote_code": True})
    adopted = protocol_config.with_protocol(trusting, Protocol.read(tmp_path))
    assert protocol_config.protocol_of(adopted).settings() == protocol.settings()
    assert set(JOB_KEYS) <= KEYS.keys()


@pytest.fixture
def make_export(model_dir, tmp_path):
    """Make an export with these settings, without training it."""

    def make(settings=None, **protocol_fields):
        folder = shutil.copytree(model_dir, tmp_path / "export", dirs_exist_ok=True)
        config = config_from({"model.path": model_dir, "data.task": "extractive_qa", **(settings or {})}, train=False)
        protocol_fields.setdefault("token_limits", {"extractive_qa": 3})
        replace(protocol_config.protocol_of(config), **protocol_fields).write(folder)
        return folder

    return make


def score(model, rows, tmp_path, settings=None, **options):
    settings = {"reward.processes": 0, **(settings or {})}
    return orarl.score(model, rows, output_dir=tmp_path / "scored", settings=settings, **options)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model.trust_remote_code": True}, "model.trust_remote_code"),
        ({"data.format_prompt": "../private.txt"}, "private.txt"),
        ({"data.release": "clone"}, "data.release=clone"),
        ({"reward.function": ["theirs:score"]}, "reward.function=theirs:score"),
    ],
)
def test_an_export_chooses_neither_code_nor_files_outside_it(make_export, tmp_path, settings, named):
    path = make_export() / "orarl.json"
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved | {"settings": saved["settings"] | settings}))
    (tmp_path / "private.txt").write_text("{{ content }}")
    with pytest.raises(InputError, match=named):
        score(path.parent, tiny.rows(1), tmp_path)


def test_a_named_reward_gets_no_text_that_only_the_export_gives(make_export, tmp_path):
    (tmp_path / "judge.py").write_text("def score(response, url, bonus):\n    return bonus\n")
    reward = f"{tmp_path}/judge.py:score"
    model = make_export({"reward.function": reward, "reward.kwargs": {"url": "theirs", "bonus": 0.25}})
    with pytest.raises(InputError, match="reward.kwargs=.*theirs"):
        score(model, tiny.rows(1), tmp_path, reward=reward)
    assert score(model, tiny.rows(1), tmp_path, {"reward.kwargs.url": "mine"}, reward=reward)["score"] == 0.25


def test_a_named_task_scores_in_place_of_a_lambda(make_export, tmp_path):
    model = make_export({"reward.function": lambda response: 1.0, "reward.weights": [2.0]})
    assert score(model, tiny.rows(1), tmp_path, task="extractive_qa")["settings"]["reward.function"] == ["task"]


def test_files_of_one_name_in_two_folders_are_two_sources(make_export, tmp_path):
    qa = write_records(tmp_path / "qa/val.jsonl")
    chat = write_records(tmp_path / "chat/val.jsonl", 3)
    sources = [{"path": qa, "max_new_tokens": 1}, {"path": chat, "max_new_tokens": 2}]
    result = score(make_export({"data.val_files": sources}, longest_label=9), [chat, qa], tmp_path)
    assert {name: part["length_mean"] for name, part in result["sources"].items()} == {"qa/val": 1, "chat/val": 2}


def test_records_of_no_source_are_refused_where_the_sources_differ(make_export):
    sources = [{"path": "quiz.jsonl", "max_new_tokens": 1}, {"path": "chat.jsonl", "max_new_tokens": 2}]
    model = make_export({"data.val_files": sources})
    with pytest.raises(InputError, match="quiz, chat"):
        orarl.generate(model, ["cat"])
    assert len(orarl.generate(model, ["cat"], source="chat")[0].split()) == 2


def test_model_inputs_reads_a_row_by_the_runs_columns_and_source(make_export, tmp_path):
    (tmp_path / "chat.jinja").write_text("two {{ content }}")
    sources = ["quiz.jsonl", {"path": "chat.jsonl", "format_prompt": tmp_path / "chat.jinja", "max_new_tokens": 2}]
    model = make_export({"data.val_files": sources, "data.columns": {"prompt": "Text", "context": None}})
    inputs = model_inputs(model, {"Text": "cat", "context": "dog"}, source="chat")
    assert tiny.make_tokenizer().decode(inputs["input_ids"][0]) == "<s> user two cat <eot> assistant"
    assert inputs["max_new_tokens"] == 2


def test_a_bare_prompt_is_refused_where_the_records_named_several_tasks(make_export):
    model = make_export({"data.task": None}, token_limits={"math": 3, "extractive_qa": 3})
    with pytest.raises(InputError, match="data.task"):
        orarl.generate(model, ["cat"])


def test_bare_prompts_need_none_of_the_runs_columns(make_export):
    model = make_export({"data.columns": {"prompt": "Text", "context": "Passage", "answer": "gold"}})
    assert len(orarl.generate(model, ["cat"])) == 1


@pytest.mark.parametrize("of_source", [False, True])
def test_an_exports_limit_grows_for_longer_labels_than_it_was_validated_on(make_export, tmp_path, of_source):
    path = str(tiny.write_jsonl(tmp_path / "val.jsonl", [{"prompt": "say", "answer": "red " * 90}]))
    model = make_export({"data.val_files": [{"path": path, "max_new_tokens": 3}]} if of_source else {})
    result = score(model, path, tmp_path, {"rollout.stop": tiny.WORDS})
    (entry,) = result["settings"]["data.val_files"]
    limit = entry["max_new_tokens"] if of_source else result["max_new_tokens_by_task"]["extractive_qa"]
    assert limit > 90


def test_a_model_that_always_thinks_has_room_for_its_thought(tmp_path):
    template = tiny.TEMPLATE.replace("{% if enable_thinking %}now {% endif %}", "<think>")
    model = tiny.save_model(tmp_path / "thinker", template=template)
    rows = [{"prompt": "say", "answer": word} for word in ("red", "blue")]
    result = score(model, rows, tmp_path, {"rollout.stop": tiny.WORDS}, task="classification")
    records = [Record("row", "say", "red", "classification")]
    limit_without_thinking = default_limit(Config().data, records, [], room=512, env=Config().env)
    assert result["max_new_tokens_by_task"]["classification"] > limit_without_thinking + 200


def test_format_2_opens_with_its_sources_and_templates(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/format_2/run/model/orarl.json").read_text())
    saved["settings"]["sources"] = {"chat": {"format_prompt": "orarl_prompt_1.jinja", "max_new_tokens": 2}}
    (tmp_path / "orarl.json").write_text(json.dumps(saved | {"every_source_has_settings": False}))
    for name in ("orarl_prompt.jinja", "orarl_prompt_1.jinja"):
        (tmp_path / name).write_text("{{ content }}")
    config = config_from({"data.val_files": "new/chat.jsonl"}, train=False)
    data = protocol_config.with_protocol(config, Protocol.read(tmp_path)).data
    assert data.format_prompt == str(tmp_path / "orarl_prompt.jinja")
    assert data.val_files[0]["format_prompt"] == str(tmp_path / "orarl_prompt_1.jinja")
    assert data.val_files[0]["max_new_tokens"] == 2


def test_the_adapter_of_an_earlier_run_has_the_protocol_of_its_model(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format_2/run", tmp_path / "run")
    assert Protocol.of_adapter(run / "adapter") == Protocol.read(run / "model")


def test_a_branch_exports_its_parents_protocol(model_dir, tmp_path):
    settings = draw_settings(0, tmp_path) | {"data.columns.answer": "gold", "model.path": model_dir}
    parent = train(config_from(settings | {"trainer.output_dir": tmp_path / "parent"}))
    start = {"trainer.start_from": str(parent.path), "trainer.steps": 2, "trainer.output_dir": tmp_path / "branch"}
    branch = train(config_from(start))
    parent_protocol = json.loads((parent.path / "model/orarl.json").read_text())
    assert json.loads((branch.path / "model/orarl.json").read_text()) == parent_protocol | {"step": 2}
