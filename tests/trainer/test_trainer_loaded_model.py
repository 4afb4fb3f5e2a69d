"""`model=` may be a transformers or peft model that is already loaded."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import orarl
from orarl import InputError
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, weights

SETTINGS = {"rollout.max_new_tokens": 6, "reward.processes": 0, "actor.lr": 1e-2, "algorithm": "orarl"}


@pytest.fixture
def model(model_dir):
    """The tiny model, with one tensor that differs from its folder's."""
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    with torch.no_grad():
        model.model.norm.weight.mul_(1.5)
    return model


@pytest.fixture
def fit(model_dir, tmp_path):
    def fit(model, folder="run", settings=(), **arguments):
        if isinstance(model, torch.nn.Module):
            arguments = {"tokenizer": AutoTokenizer.from_pretrained(model_dir)} | arguments
        output_dir = folder and tmp_path / folder
        run = orarl.train(model, tiny.rows(), output_dir=output_dir, settings=SETTINGS | dict(settings), **arguments)
        return RunFolder(run.path)

    return fit


def save(model, model_dir, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model_dir).save_pretrained(folder)
    return folder


def test_it_trains_from_the_edited_weights_and_is_itself_left_unchanged(fit, model, model_dir, tmp_path):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    run = fit(model)
    assert_same_weights(run, fit(save(model, model_dir, tmp_path / "edited"), "from_folder"))
    assert weights(run)["model.norm.weight"].mean() > 1.4
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_stopped_run_resumes_with_the_same_model_and_refuses_another(fit, model, tmp_path):
    fit(model, callbacks=[lambda trainer, metrics: trainer.stop()])
    assert_same_weights(fit(model), fit(model, "whole"))
    with torch.no_grad():
        model.model.norm.weight.add_(1)
    with pytest.raises(InputError, match="starting weights"):
        fit(model)
    assert len(list((tmp_path / "run" / "starting_model").iterdir())) == 1


def test_without_an_output_dir_the_same_call_finds_its_run(fit, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fit(model, None).path == fit(model, None).path


def test_frozen_parameters_stay_frozen(fit, model):
    model.model.layers[0].requires_grad_(False)
    trained = weights(fit(model, "run", {"model.dtype": "float32"}))
    moved = {name for name, tensor in trained.items() if not torch.equal(tensor, model.state_dict()[name])}
    assert moved == {name for name in trained if not name.startswith("model.layers.0.")}


def test_a_peft_model_trains_its_adapter_on_its_edited_base(fit, model, model_dir, tmp_path):
    base = save(model, model_dir, tmp_path / "base")
    adapted = get_peft_model(model, LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "v_proj"]), "mine")
    with torch.no_grad():
        adapted.base_model.model.model.layers[0].self_attn.v_proj.lora_B["mine"].weight.normal_()
    adapted.save_pretrained(tmp_path / "adapters")
    run = fit(adapted)
    from_folders = fit(base, "from_folders", {"model.adapter": tmp_path / "adapters" / "mine"})
    assert_same_weights(run, from_folders)
    assert len(load_file(run.path / "adapter" / "adapter_model.safetensors")) == 4 * len(model.model.layers)


def add_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)


def replace_module(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def replace_forward(model):
    model.model.norm.forward = lambda hidden: hidden


@pytest.mark.parametrize(
    ("change", "named"), [(add_hook, "model.norm"), (replace_forward, "model.norm"), (replace_module, "mlp.act_fn")]
)
def test_a_change_that_its_files_cannot_hold_is_refused_and_nothing_is_left(fit, model, tmp_path, change, named):
    change(model)
    with pytest.raises(InputError, match=named):
        fit(model)
    assert not (tmp_path / "run").exists()


def test_a_model_that_was_used_with_transformers_own_hooks_is_accepted(fit, model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model(torch.tensor([[1, 2]]), output_hidden_states=True)
    assert fit(model, settings={"trainer.steps": 1}).checkpoints.steps() == [1]


def test_the_tokenizer_goes_with_a_loaded_model_only(fit, model, model_dir):
    with pytest.raises(InputError, match="tokenizer="):
        fit(model, tokenizer=None)
    with pytest.raises(InputError, match="tokenizer"):
        fit(model_dir, tokenizer=AutoTokenizer.from_pretrained(model_dir))
