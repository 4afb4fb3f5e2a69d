"""`orarl export` writes any checkpoint as a model, and uploads it to a stand-in for the hub."""

import errno
import json
import shutil
from functools import partial

import pytest
import torch
import yaml
from huggingface_hub import ModelCard, hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl import export
from orarl.jobs.export import scratch
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.jobs.inference_model import open_model
from orarl.runtime.cache import cache_folder
from orarl.serving import model_inputs
from orarl.trainer.run.settings import load_config
from tests.helpers import hub as stand_in
from tests.helpers import tiny
from tests.helpers.runs import ROOT, weights

SAVE_EVERY_STEP = ("trainer.save_every=1", "trainer.val_every=1", "trainer.keep_last=9")


@pytest.fixture
def run_export(script_command):
    return partial(script_command, export)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serve repositories by name. At first there is only the public "me/open"."""
    with stand_in.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories


@pytest.fixture
def stored_run(tmp_path):
    """Copy a run that needs no training. The model that it started from is in `model/` beside it."""
    shutil.copytree(ROOT / "tests/fixtures/format_2", tmp_path, dirs_exist_ok=True)
    config_file = tmp_path / "run/config.yaml"
    settings = yaml.safe_load(config_file.read_text())
    settings["model"]["path"] = str(tmp_path / "model")
    config_file.write_text(yaml.safe_dump(settings))
    return tmp_path / "run"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("settings", [(), ("model.lora_rank=2",), ("model.dtype=bfloat16", "model.freeze=[layers.0]")])
def test_any_step_of_a_live_run_is_the_model_that_a_run_to_that_step_exports(train, run_export, tmp_path, settings):
    run = train(*SAVE_EVERY_STEP, *settings)
    shorter = train("trainer.steps=2", *settings)
    with run.claimed():
        run_export(run.path, "--step", 2, "--to", "out").succeeded()
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(shorter), atol=0, rtol=0)
    for path in (shorter.path / "model").glob("*.json"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_a_lora_checkpoint_gives_the_results_of_its_validation_in_every_form(train, run_export, tmp_path):
    run = train(*SAVE_EVERY_STEP, "model.lora_rank=2")
    metrics = run.history()[2]

    # Merged, it gives the same responses in plain transformers.
    run_export(f"{run.path}:2", "--to", "merged").succeeded()
    model = AutoModelForCausalLM.from_pretrained("merged")
    tokenizer = AutoTokenizer.from_pretrained("merged")
    for row, prediction in zip(tiny.rows(7), run.answers(2), strict=True):
        inputs = model_inputs(tmp_path / "merged", row)
        response_ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(response_ids, skip_special_tokens=True) == prediction["response"]

    card = ModelCard.load(tmp_path / "merged/README.md")
    assert f"| This model | {metrics['val/score']:.3f} ± {metrics['val/score_margin']:.3f} |" in card.text
    assert "`orarl`, with LoRA of rank 2" in card.text
    assert "`train.jsonl`" in card.text
    assert str(tmp_path.parent) not in str(card)

    # As an adapter, it has the run's tensors in the dtype that was asked for.
    run_export(run.path, "--to", "adapter", "--adapter", "--dtype", "bfloat16").succeeded()
    trained = load_file(run.path / "adapter/adapter_model.safetensors")
    expected = {name: tensor.bfloat16() for name, tensor in trained.items()}
    torch.testing.assert_close(load_file(tmp_path / "adapter/adapter_model.safetensors"), expected, atol=0, rtol=0)

    # Without an export, it gets the same score.
    settings = {"reward.processes": 0, "validation.greedy_only": False}
    result = orarl.score(f"{run.path}:2", tiny.rows(7), output_dir="scored", settings=settings)
    assert result["score"] == metrics["val/score"]
    assert result["score_margin"] == metrics["val/score_margin"]
    assert result["model"] == f"{run.path}:2"
    assert result["majority@8"] <= result["pass@8"]


def test_a_refused_export_leaves_no_folder(train, run_export, tmp_path, model_dir):
    run = train()
    run_export(run.path, "--to", run.path).refused(f"--to {run.path}")
    run_export(run.path, "--to", "out", "--step", "9").refused("--step 9", "3, last, best")
    run_export(run.path, "--to", "out", "--adapter").refused("--adapter")
    run_export(run.path, "--to", "out", "--public").refused("--public", "--upload")

    other_weights = tiny.save_model(tmp_path / "other", seed=1)
    replace_in_file(run.path / "config.yaml", str(model_dir), str(other_weights))
    run_export(run.path, "--to", "out").refused(other_weights, run.path)
    assert not (tmp_path / "out").exists()


def test_an_upload_happens_only_when_asked_and_is_private(train, run_export, tmp_path, hub):
    run = train()
    run_export(run.path, "--to", "kept").succeeded()
    assert list(hub) == ["me/open"]
    run_export(run.path, "--to", "sent", "--upload", "me/new").succeeded()
    assert hub["me/new"]["private"]
    assert hub["me/new"]["files"] == files_in(tmp_path / "sent")


def test_an_upload_to_a_public_repository_must_be_asked_for(stored_run, run_export, hub):
    run_export(stored_run, "--to", "refused", "--upload", "me/open").refused("--upload me/open", "--public")
    assert not hub["me/open"]["files"]
    run_export(stored_run, "--to", "sent", "--upload", "me/open", "--public").succeeded()
    assert hub["me/open"]["files"]


def test_an_upload_names_no_folder_and_no_server(train, run_export, tmp_path, hub, model_dir):
    source = shutil.copytree(model_dir, tmp_path / "source")
    update_json(source / "config.json", _name_or_path=str(source))
    (tmp_path / "judge.py").write_text("def score(response, host, bonus):\n    return bonus\n")
    run = train(
        f"model.path={source}",
        "model.lora_rank=2",
        f"reward.function={tmp_path}/judge.py:score",
        "++reward.kwargs={host:judge-7,bonus:0.5}",
        f"++data.fields.database={tmp_path}/shop.sqlite",
        "data.val_files=null",
        "algorithm=grpo",
        "trainer.steps=1",
    )
    run_export(run.path, "--to", "merged", "--upload", "me/merged").succeeded()
    run_export(run.path, "--to", "adapter", "--upload", "me/adapter", "--adapter").succeeded()

    sent = b"".join([*hub["me/merged"]["files"].values(), *hub["me/adapter"]["files"].values()])
    assert str(tmp_path.parent).encode() not in sent
    assert b"judge-7" not in sent
    assert b"judge.py:score" in sent
    with pytest.raises(orarl.InputError, match="<hidden>"):
        orarl.score("me/merged", tiny.rows(1), output_dir="scored")


def test_a_second_upload_deletes_stale_model_files_and_keeps_an_edited_card(stored_run, run_export, hub):
    run_export(stored_run, "--to", "first", "--upload", "me/model").succeeded()
    files = hub["me/model"]["files"]
    exported_names = set(files)
    for name in ("orarl_prompt.jinja", "adapter_config.json", "added_tokens.json", "notes.md"):
        files[name] = b"{}"
    edited_card = files["README.md"].replace(b"## Scores", b"Use it well.\n\n## Scores")
    files["README.md"] = edited_card

    run_export(stored_run, "--to", "second", "--upload", "me/model").succeeded()
    assert set(files) == exported_names | {"notes.md"}
    assert files["README.md"] == edited_card


def test_a_second_upload_replaces_a_card_that_nobody_edited(stored_run, run_export, hub):
    run_export(stored_run, "--to", "first", "--upload", "me/model").succeeded()
    replace_in_file(stored_run / "config.yaml", "rows.jsonl", "renamed.jsonl")
    run_export(stored_run, "--to", "second", "--upload", "me/model").succeeded()
    assert b"renamed.jsonl" in hub["me/model"]["files"]["README.md"]


def test_an_export_that_transformers_has_cached_gets_its_protocol_too(stored_run, run_export, hub):
    run_export(stored_run, "--to", "sent", "--upload", "me/model").succeeded()
    for name in hub["me/model"]["files"].keys() - {"orarl.json"}:
        hf_hub_download("me/model", name)
    with open_model(load_config(["model.path=me/model"], train=False)) as model:
        assert model.token_limits == {"extractive_qa": 6}


def test_an_adapter_on_the_hub_brings_its_base_and_its_protocol(train, run_export, hub, model_dir):
    hub["me/base"] = {"private": False, "files": files_in(model_dir)}
    run = train("model.path=me/base", "model.lora_rank=2", "trainer.steps=1", "data.system_prompt=two")
    run_export(run.path, "--to", "sent", "--adapter", "--upload", "me/adapter").succeeded()
    prompts = [row["prompt"] for row in tiny.rows(7)]
    assert orarl.generate("me/adapter", prompts) == [prediction["response"] for prediction in run.answers(1)]


def test_a_second_export_into_a_folder_that_is_being_written_is_refused(stored_run, run_export, tmp_path, monkeypatch):
    write_model = Checkpoint.write_model
    competing_results = []

    def write_and_compete(self, *arguments):
        write_model(self, *arguments)
        competing_results.append(run_export(stored_run, "--to", "out"))

    monkeypatch.setattr(Checkpoint, "write_model", write_and_compete)
    run_export(stored_run, "--to", "out").succeeded()
    (competing,) = competing_results
    competing.refused("--to out")
    assert (tmp_path / "out/model.safetensors").is_file()


@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_full_disk_leaves_no_part_of_a_model(stored_run, run_export, tmp_path, monkeypatch, folder_exists):
    def fail_as_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if folder_exists:
        (tmp_path / "out").mkdir()
    monkeypatch.setattr("orarl.trainer.run.protocol.Protocol.write", fail_as_a_full_disk)  # It follows the weights.
    result = run_export(stored_run, "--to", "out")
    assert result.code == 1
    assert str(tmp_path / "out") in result.stderr
    assert [path.name for path in tmp_path.glob("out*")] == (["out"] if folder_exists else [])
    assert list(tmp_path.glob("out/*")) == []


def test_the_next_command_removes_the_model_of_a_killed_job_but_not_of_a_live_one(stored_run, run_export):
    killed = cache_folder() / f"{scratch.PREFIX}{'0' * 32}"
    killed.mkdir(parents=True)
    with scratch.scratch_folder() as live:
        run_export(stored_run, "--to", "out").succeeded()
        assert live.exists()
    assert list(cache_folder().glob(f"{scratch.PREFIX}*")) == []


def test_the_code_of_another_persons_model_is_not_run_by_an_export(stored_run, train, run_export, tmp_path):
    train("trainer.steps=1", "data.val_files=null")  # Having trained another model must not count as trust.
    (tmp_path / "model/theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    update_json(
        tmp_path / "model/tokenizer_config.json",
        auto_map={"AutoTokenizer": [None, "theirs.Tokenizer"]},
        tokenizer_class="Tokenizer",
    )
    replace_in_file(stored_run / "config.yaml", "trust_remote_code: false", "trust_remote_code: true")
    run_export(stored_run, "--to", "out").refused("--trust-remote-code")
    assert not (tmp_path / "ran").exists()
