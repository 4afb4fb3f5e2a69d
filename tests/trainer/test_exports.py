"""An export works wherever its source did, and what cannot be exported is refused before the first step."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from orarl.errors import InputError
from orarl.models.copying import copy_small_files
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.models.settings import ModelConfig
from orarl.trainer.dry_run import describe_run
from orarl.trainer.run.settings import load_config
from orarl.workers.weights.loading import load_model
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import script, series, weights


@pytest.fixture
def source(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "source")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3", "gpt_oss", "llama4", "mistral3"])
def test_a_sample_of_the_architectures_trains_and_exports(kind):
    sweep = script("sweeps/architectures.py")
    assert sweep.verdict(kind) == sweep.WORKS


def test_the_sources_files_are_kept_as_they_were_and_nothing_else_is(source, train):
    update_json(source / "generation_config.json", temperature=0.6, do_sample=False, pad_token_id=-1)
    update_json(source / "config.json", rope_theta=1e5)
    for name in ("LICENSE", "preprocessor_config.json", "trainer_state.json", "keys.txt", "train.py"):
        (source / name).write_text("{}")
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("enable_thinking", "other"))
    previous_umask = os.umask(0o027)
    try:
        run = train(f"model.path={source}", "trainer.steps=1", "model.lora_rank=2")
    finally:
        os.umask(previous_umask)
    exported = {path.name: path.read_bytes() for path in (run.path / "model").iterdir()}
    changed_or_left_out = {path.name for path in source.iterdir() if exported.get(path.name) != path.read_bytes()}
    assert changed_or_left_out == {"model.safetensors", "trainer_state.json", "keys.txt", "train.py"}
    paths = [*(run.path / "model").iterdir(), *(run.path / "adapter").iterdir()]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o640}


def test_tensors_keep_their_names_and_those_that_are_not_loaded_their_values(source, train):
    path = source / "model.safetensors"
    before = {name.removeprefix("model."): tensor.clone() for name, tensor in load_file(path).items()}
    before["lm_head.weight"] = before["embed_tokens.weight"].clone()
    before["mtp.fc.weight"] = torch.rand(3).half()
    save_file(before, path, metadata={"format": "pt"})

    after = weights(train(f"model.path={source}", "trainer.steps=1"))
    assert after.keys() == before.keys()
    assert torch.equal(after["lm_head.weight"], after["embed_tokens.weight"])
    assert [name for name in after if torch.equal(after[name], before[name])] == ["mtp.fc.weight"]


def test_a_source_in_pickled_shards_is_exported(source, train):
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    weight_map = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert weights(train(f"model.path={source}", "trainer.steps=1")).keys() == tensors.keys()


def test_what_cannot_be_exported_is_refused_before_the_first_step(source, train, tmp_path, monkeypatch):
    monkeypatch.setattr("orarl.workers.weights.export._stored", lambda *_, **__: ())
    with pytest.raises(InputError, match="export"):
        train(f"model.path={source}", folder="run")
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_source_that_is_stored_quantised_is_refused(source, train):
    update_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(InputError, match="model.quantize=nf4"):
        train(f"model.path={source}")


def test_frozen_experts_are_named(tmp_path, base, caplog):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    describe_run(load_config([*base, f"model.path={folder}", "model.lora_rank=2", "trainer.dry_run=true"]))
    assert "frozen" in caplog.text
    assert "gate_up_proj" in caplog.text


def test_a_run_goes_on_from_an_adapter_which_is_also_its_reference(train):
    first = train("model.lora_rank=2", "model.lora_alpha=3", "model.lora_targets=[q_proj,up_proj]")
    start = f"model.path={first.path / 'adapter'}"
    unmoved = train(start, "actor.lr=0", "trainer.steps=1", "reference.kl_loss_coef=0.1")
    torch.testing.assert_close(weights(unmoved), weights(first), atol=0, rtol=0)
    assert series(unmoved, "actor/kl") == pytest.approx([0], abs=1e-6)
    assert series(unmoved, "val/score")[0] == series(first, "val/score")[-1]
    with pytest.raises(InputError, match="model.lora_rank=4"):
        train(start, "model.lora_rank=4")
    update_json(first.path / "adapter" / "adapter_config.json", use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        train(start)


def small_files_of(source, target):
    """Export all but the weights, and return the names of the files."""
    copy_small_files(ModelFiles(str(source), ModelConfig()), target, "float32", {})
    return {path.name for path in target.iterdir()}


def test_neither_a_file_with_a_like_name_nor_a_link_to_another_is_exported(source, tmp_path):
    expected = small_files_of(source, tmp_path / "before")
    for name in ("api_tokens.json", "wandb_config.json", "tokenizer_notes.txt", "license_key.txt", "vocab_secret.json"):
        (source / name).write_text("{}")
    (tmp_path / "private").write_text("a key")
    (source / "LICENSE").symlink_to(tmp_path / "private")
    moved_tokenizer = (source / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    (source / "tokenizer.json").symlink_to(moved_tokenizer)
    assert small_files_of(source, tmp_path / "after") == expected
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.jinja").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="chat_template.jinja"):
        small_files_of(source, tmp_path / "refused")


def test_only_the_code_that_a_model_names_is_exported(source, tmp_path):
    update_json(source / "config.json", auto_map={"AutoModel": "modeling.Model"})
    for name, text in (("modeling.py", "from .layers import Layer\n"), ("layers.py", ""), ("train.py", "")):
        (source / name).write_text(text)
    names = small_files_of(source, tmp_path / "out")
    assert {name for name in names if name.endswith(".py")} == {"modeling.py", "layers.py"}


def test_plain_generate_stops_at_the_tokenizers_end_token_too(source, tmp_path):
    update_json(source / "generation_config.json", eos_token_id=tiny.EOS)
    update_json(source / "tokenizer_config.json", eos_token="<eot>")
    small_files_of(source, tmp_path / "out")
    assert set(GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id) == {tiny.EOS, tiny.EOT}


def save_adapter(base, folder, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "gaussian", "use_rslora": True}, {"layers_to_transform": [1], "lora_dropout": 0.1}],
)
def test_an_adapter_that_is_allowed_gives_pefts_logits(model_dir, tmp_path, options):
    peft_model = save_adapter(model_dir, tmp_path, **options)
    ids = torch.arange(9)[None]
    shutil.copy(model_dir / "config.json", tmp_path)  # as some trainers do
    settings = load_config([f"model.path={tmp_path}"], train=False).model
    torch.testing.assert_close(load_model(settings.path, settings)(ids).logits, peft_model(ids).logits)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("init_lora_weights", "pissa"),
        ("init_lora_weights", "olora"),
        ("alora_invocation_tokens", [4]),
        ("bias", "all"),
        ("peft_type", "ADALORA"),
        ("a_later_variant", {"on": True}),
    ],
)
def test_an_adapter_with_a_setting_that_is_not_known_to_be_plain_is_refused(model_dir, tmp_path, name, value):
    save_adapter(model_dir, tmp_path)
    update_json(tmp_path / "adapter_config.json", **{name: value})
    with pytest.raises(InputError, match=f"{name}="):
        load_config([f"model.path={tmp_path}"], train=False)


def test_a_folder_with_a_model_and_an_adapter_is_refused(source, train):
    save_adapter(source, source)
    with pytest.raises(InputError, match=f"{source}.* adapter"):
        train(f"model.path={source}")


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_an_adapters_chat_template_is_used_and_exported(train, tmp_path, with_tokenizer):
    adapter = tmp_path / "adapter"
    save_adapter(tiny.save_model(tmp_path / "plain", template=None), adapter)
    if with_tokenizer:
        tiny.make_tokenizer().save_pretrained(adapter)
    else:
        (adapter / "chat_template.jinja").write_text(tiny.TEMPLATE)
    run = train(f"model.path={adapter}", "trainer.steps=1", "data.system_prompt=say", "data.val_files=null")
    assert AutoTokenizer.from_pretrained(run.path / "model").chat_template.endswith(tiny.TEMPLATE)
    assert (run.path / "adapter/chat_template.jinja").read_text() == tiny.TEMPLATE


def test_an_auto_class_of_peft_loads_a_vision_models_adapter(train, tmp_path):
    from peft import AutoPeftModel

    tiny_vision.save_model(tmp_path / "vision", "qwen3_5")
    run = train(
        f"model.path={tmp_path / 'vision'}", "model.lora_rank=2", "trainer.steps=1", "rollout.max_new_tokens=20"
    )
    merged = AutoPeftModel.from_pretrained(run.path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), type(merged).from_pretrained(run.path / "model").state_dict())


RUN_IN_OLD_TRANSFORMERS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], return_tensors="pt")
torch.save((transformers.__version__, ids, model.float()(ids).logits.detach()), sys.argv[2])
"""


@pytest.mark.slow
def test_transformers_4_57_opens_an_export_of_the_default_model(train, tmp_path):
    uv = Path(sys.executable).with_name("uv")
    install = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    old = ["transformers==4.57.1", "huggingface-hub==0.36.0", "tokenizers==0.22.1"]
    subprocess.run([*install, "--target", tmp_path / "old", *old], check=True)
    folder = locate(load_config().model.path)
    run = train(f"model.path={folder}", "algorithm=sft", "trainer.steps=1", "actor.lr=1e-4", "data.val_files=null")
    command = [sys.executable, "-c", RUN_IN_OLD_TRANSFORMERS, run.path / "model", tmp_path / "result"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(tmp_path / "old")})
    version, ids, logits = torch.load(tmp_path / "result")
    ours = AutoModelForCausalLM.from_pretrained(run.path / "model")(ids).logits
    assert version == "4.57.1"
    assert torch.allclose(logits, ours, atol=1e-3)


def test_a_model_that_looks_at_later_tokens_is_refused():
    sweep = script("sweeps/architectures.py")
    verdict = sweep.verdict("roberta")
    assert verdict.outcome is sweep.Outcome.REFUSED
    assert "log-probs" in verdict.reason or verdict.reason.startswith("it cannot")
