import errno
import json
import shutil

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl import export
from orarl.config.loading import load_config
from orarl.data.media.plan import cache_folder
from orarl.jobs.export import scratch
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.jobs.inference_model import open_model
from orarl.serving import model_inputs
from tests.helpers import hub as stand_in
from tests.helpers import tiny
from tests.helpers.runs import ROOT, weights

SAVING = "trainer.save_every=1", "trainer.val_every=1", "trainer.keep_last=9"


@pytest.mark.parametrize("settings", [(), ("model.lora_rank=2",), ("model.dtype=bfloat16", "model.freeze=[layers.0]")])
def test_any_step_of_a_live_run_is_the_model_that_a_run_to_that_step_exports(train, script_command, tmp_path, settings):
    run, shorter = train(*SAVING, *settings), train("trainer.steps=2", *settings)
    with run.claimed():
        assert script_command(export, run.path, "--step", 2, "--to", "out")[0] == 0
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(shorter), atol=0, rtol=0)
    for path in (shorter.path / "model").glob("*.json"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_an_export_answers_as_validation_did_and_its_card_names_no_folder(train, script_command, tmp_path, base):
    run = train(*SAVING, "model.lora_rank=2")
    assert script_command(export, f"{run.path}:2", "--to", "merged")[0] == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    for row, answer in zip(tiny.rows(7), run.answers(2), strict=True):
        ids = model.generate(**(inputs := model_inputs(tmp_path / "merged", row)))[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == answer["response"]
    card, step = ModelCard.load(tmp_path / "merged/README.md"), run.history()[2]
    assert f"| This model | {step['val/score']:.3f} ± {step['val/score_margin']:.3f} |" in card.text
    assert "`orarl`, with LoRA of rank 2" in card.text and "`train.jsonl`" in card.text
    assert str(tmp_path.parent) not in str(card)

    assert script_command(export, run.path, "--to", "adapter", "--adapter", "--dtype", "bfloat16")[0] == 0
    own, expected = (load_file(path / "adapter/adapter_model.safetensors") for path in (tmp_path, run.path))
    torch.testing.assert_close(own, {name: tensor.bfloat16() for name, tensor in expected.items()}, atol=0, rtol=0)

    settings = {"reward.processes": 0, "validation.greedy_only": False}
    result = orarl.score(f"{run.path}:2", tiny.rows(7), output_dir="scored", settings=settings)
    assert (result["score"], result["score_margin"]) == (step["val/score"], step["val/score_margin"])
    assert result["model"] == f"{run.path}:2" and result["majority@8"] <= result["pass@8"]


def test_refusals_cost_nothing(train, script_command, tmp_path, model_dir):
    run = train()
    for arguments, message in [
        (["--to", run.path], "is not empty"),
        (["--to", "out", "--step", "9"], "Use one of 3, last, best"),
        (["--to", "out", "--adapter"], "so it has none"),
        (["--to", "out", "--public"], "Add --upload"),
    ]:
        code, _, errors = script_command(export, run.path, *arguments)
        assert code == 2 and message in errors
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace(str(model_dir), str(tiny.save_model(tmp_path / "other", seed=1))))
    assert "no longer holds the weights" in script_command(export, run.path, "--to", "out")[2]
    assert not (tmp_path / "out").exists()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories


@pytest.fixture
def old_run(tmp_path, script_command):
    """A run that needs no training. Its model is in the working directory."""
    shutil.copytree(ROOT / "tests/fixtures/format_2", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "run/config.yaml"
    settings = yaml.safe_load(config.read_text())
    settings["model"]["path"] = str(tmp_path / "model")
    config.write_text(yaml.safe_dump(settings))
    return tmp_path / "run"


def test_an_upload_happens_only_when_asked_and_is_private(train, script_command, tmp_path, hub):
    run = train()
    assert script_command(export, run.path, "--to", "kept")[0] == 0 and list(hub) == ["me/open"]
    code, _, errors = script_command(export, run.path, "--to", "sent", "--upload", "me/new")
    assert code == 0, errors
    assert hub["me/new"] == {
        "private": True,
        "files": {path.name: path.read_bytes() for path in (tmp_path / "sent").iterdir()},
    }
    assert "is public" in script_command(export, run.path, "--to", "no", "--upload", "me/open")[2]
    assert not hub["me/open"]["files"]
    assert script_command(export, run.path, "--to", "open", "--upload", "me/open", "--public")[0] == 0
    assert hub["me/open"]["files"]


def test_an_upload_names_no_folder_and_no_server(train, script_command, tmp_path, hub, model_dir):
    source = shutil.copytree(model_dir, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"_name_or_path": str(source)}))
    (tmp_path / "judge.py").write_text("def score(response, host, bonus):\n    return bonus\n")
    reward = f"reward.function={tmp_path}/judge.py:score", "++reward.kwargs={host:judge-7,bonus:0.5}"
    data = f"++data.fields.database={tmp_path}/shop.sqlite", "data.val_files=null"
    run = train(f"model.path={source}", *reward, *data, "model.lora_rank=2", "algorithm=grpo", "trainer.steps=1")
    assert script_command(export, run.path, "--to", "merged", "--upload", "me/merged")[0] == 0
    assert script_command(export, run.path, "--to", "adapter", "--upload", "me/adapter", "--adapter")[0] == 0
    sent = b"".join(data for name in ("me/merged", "me/adapter") for data in hub[name]["files"].values())
    assert str(tmp_path.parent).encode() not in sent
    assert b"judge-7" not in sent
    assert b"judge.py:score" in sent
    with pytest.raises(orarl.InputError, match="withholds"):
        orarl.score("me/merged", tiny.rows(1), output_dir="scored")


def test_a_second_upload_deletes_our_stale_files_and_keeps_an_edited_card(old_run, script_command, hub):
    assert script_command(export, old_run, "--to", "first", "--upload", "me/model")[0] == 0
    files = hub["me/model"]["files"]
    ours = set(files)
    files |= dict.fromkeys(["orarl_prompt.jinja", "adapter_config.json", "added_tokens.json", "notes.md"], b"{}")
    files["README.md"] = edited = files["README.md"].replace(b"## Scores", b"Use it well.\n\n## Scores")
    assert script_command(export, old_run, "--to", "second", "--upload", "me/model")[0] == 0
    assert set(files) == ours | {"notes.md"}
    assert files["README.md"] == edited


def test_a_second_upload_replaces_a_card_that_nobody_edited(old_run, script_command, hub):
    assert script_command(export, old_run, "--to", "first", "--upload", "me/model")[0] == 0
    config = old_run / "config.yaml"
    config.write_text(config.read_text().replace("rows.jsonl", "renamed.jsonl"))
    assert script_command(export, old_run, "--to", "second", "--upload", "me/model")[0] == 0
    assert b"renamed.jsonl" in hub["me/model"]["files"]["README.md"]


def test_an_export_that_transformers_has_cached_gets_its_protocol_too(old_run, script_command, hub):
    assert script_command(export, old_run, "--to", "sent", "--upload", "me/model")[0] == 0
    for name in hub["me/model"]["files"].keys() - {"orarl.json"}:
        hf_hub_download("me/model", name)
    with open_model(load_config(["model.path=me/model"], train=False)) as model:
        assert model.token_limits == {"extractive_qa": 6}


def test_an_adapter_on_the_hub_brings_its_base_and_its_protocol(train, script_command, hub, model_dir):
    hub["me/base"] = {"private": False, "files": {path.name: path.read_bytes() for path in model_dir.iterdir()}}
    run = train("model.path=me/base", "model.lora_rank=2", "trainer.steps=1", "data.system_prompt=two")
    assert script_command(export, run.path, "--to", "sent", "--adapter", "--upload", "me/adapter")[0] == 0
    prompts = [row["prompt"] for row in tiny.rows(7)]
    assert orarl.generate("me/adapter", prompts) == [answer["response"] for answer in run.answers(1)]


def test_a_second_export_into_a_folder_that_is_being_written_is_refused(old_run, script_command, tmp_path, monkeypatch):
    write_model, second = Checkpoint.write_model, []

    def write_and_compete(self, *arguments):
        write_model(self, *arguments)
        second.append(script_command(export, old_run, "--to", "out"))

    monkeypatch.setattr(Checkpoint, "write_model", write_and_compete)
    assert script_command(export, old_run, "--to", "out")[0] == 0
    assert [code for code, _, _ in second] == [2]
    assert (tmp_path / "out/model.safetensors").is_file()


@pytest.mark.parametrize("exists", [False, True])
def test_a_full_disk_leaves_no_part_of_a_model(old_run, script_command, tmp_path, monkeypatch, exists):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if exists:
        (tmp_path / "out").mkdir()
    monkeypatch.setattr("orarl.models.copying._copy", full)  # which follows the weights
    code, _, errors = script_command(export, old_run, "--to", "out")
    assert code == 1
    assert str(tmp_path / "out") in errors
    assert [path.name for path in (*tmp_path.glob("out*"), *tmp_path.glob("out/*"))] == (["out"] if exists else [])


def test_the_next_command_removes_a_killed_jobs_model_and_not_a_live_ones(old_run, script_command):
    killed = cache_folder() / f"{scratch.PREFIX}{'0' * 32}"
    killed.mkdir(parents=True)
    with scratch.scratch_folder() as live:
        assert script_command(export, old_run, "--to", "out")[0] == 0
        assert live.exists()
    assert not list(cache_folder().glob(f"{scratch.PREFIX}*"))


def test_the_code_of_another_persons_model_is_not_run_by_an_export(old_run, train, script_command, tmp_path):
    train("trainer.steps=1", "data.val_files=null")
    (tmp_path / "model/theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    path = tmp_path / "model/tokenizer_config.json"
    theirs = {"auto_map": {"AutoTokenizer": [None, "theirs.Tokenizer"]}, "tokenizer_class": "Tokenizer"}
    path.write_text(json.dumps(json.loads(path.read_text()) | theirs))
    config = old_run / "config.yaml"
    config.write_text(config.read_text().replace("trust_remote_code: false", "trust_remote_code: true"))
    code, _, errors = script_command(export, old_run, "--to", "out")
    assert code == 2
    assert "--trust-remote-code" in errors
    assert not (tmp_path / "ran").exists()
