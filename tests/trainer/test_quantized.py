"""`model.quantize=nf4`, and how frozen weights are held."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file

from orarl.errors import InputError
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.runs import assert_same_training, assert_same_weights, make_worker

LORA = "model.lora_rank=2"
NF4 = "model.quantize=nf4"


def adapter(run):
    return load_file(run.path / "adapter" / "adapter_model.safetensors")


def test_qlora_trains_and_exports_as_lora_does_on_the_rounded_weights(train, tmp_path):
    plain_folder = tiny.save_model(tmp_path / "plain", attention_bias=True)
    rounded_folder = tiny.save_model(tmp_path / "rounded", attention_bias=True)
    model = tiny.make_model(attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(plain_folder)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            packed, state = quantize_4bit(parameter.data, blocksize=64, quant_type="nf4")
            parameter.data = dequantize_4bit(packed, state)
    model.save_pretrained(rounded_folder)

    settings = [LORA, "reference.kl_loss_coef=0.1", "actor.gradient_checkpointing=true"]
    quantized = train(*settings, f"model.path={plain_folder}", NF4)
    rounded = train(*settings, f"model.path={rounded_folder}")
    assert_same_training(quantized, rounded)
    torch.testing.assert_close(adapter(quantized), adapter(rounded), atol=2e-3, rtol=0)


def test_a_resumed_run_equals_the_unbroken_one_and_must_stay_quantized(train):
    train(LORA, NF4, "trainer.steps=2", folder="resumed")
    assert_same_weights(train(LORA, NF4, folder="resumed"), train(LORA, NF4))
    with pytest.raises(InputError, match="model.quantize"):
        train(LORA, "trainer.steps=4", folder="resumed")


@pytest.mark.parametrize("settings", [[], [NF4]], ids=["bfloat16", "nf4"])
def test_frozen_weights_are_held_once_and_as_the_plan_says(base, settings):
    worker = make_worker(load_config([*base, LORA, "model.dtype=bfloat16", *settings]))
    model = worker.weights.policy.model
    optimizer = worker.actor.optimizer
    held = {
        *model.parameters(),
        *(buffer for name, buffer in model.named_buffers() if "rotary" not in name),
        *worker.weights.masters.values(),
        *optimizer.exp_avg.values(),
        *optimizer.exp_avg_sq.values(),
    }
    assert sum(tensor.nbytes for tensor in held) == worker.memory.estimate.at_rest
    assert {master.dtype for master in worker.weights.trainable.values()} == {torch.float32}


def test_quantizing_without_adapters_is_refused(train):
    with pytest.raises(InputError, match="model.lora_rank"):
        train(NF4)


def test_quantizing_a_model_without_linear_layers_is_refused(train, tmp_path):
    folder = tiny.save_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(InputError, match="model.quantize.*gpt2"):
        train(LORA, NF4, f"model.path={folder}")
