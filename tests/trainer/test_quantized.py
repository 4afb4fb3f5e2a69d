"""`model.quantize=nf4`, and how frozen weights are held."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file

from orarl.config.loading import load_config
from orarl.errors import InputError
from tests.helpers import tiny
from tests.helpers.runs import assert_same_training, assert_same_weights, make_worker

LORA, NF4 = "model.lora_rank=2", "model.quantize=nf4"


def test_it_trains_and_exports_as_lora_does_on_the_rounded_weights(train, tmp_path):
    rounded, plain = (tiny.save_model(tmp_path / name, attention_bias=True) for name in ("rounded", "plain"))
    model = tiny.make_model(attention_bias=True)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.1)
    model.save_pretrained(plain)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    model.save_pretrained(rounded)
    settings = LORA, "reference.kl_loss_coef=0.1", "actor.gradient_checkpointing=true"
    ours, theirs = train(*settings, f"model.path={plain}", NF4), train(*settings, f"model.path={rounded}")
    assert_same_training(ours, theirs)
    adapters = [load_file(run.path / "adapter" / "adapter_model.safetensors") for run in (ours, theirs)]
    torch.testing.assert_close(*adapters, atol=2e-3, rtol=0)


def test_a_resumed_run_is_the_unbroken_one(train):
    train(LORA, NF4, "trainer.steps=2", folder="resumed")
    assert_same_weights(train(LORA, NF4, folder="resumed"), train(LORA, NF4))
    with pytest.raises(InputError, match="model.quantize"):
        train(LORA, "trainer.steps=4", folder="resumed")


@pytest.mark.parametrize("settings", [(), (NF4,)])
def test_frozen_weights_are_held_once_and_as_the_plan_says(base, settings):
    worker = make_worker(load_config([*base, LORA, "model.dtype=bfloat16", *settings]))
    model, optimizer = worker.weights.policy.model, worker.actor.optimizer
    held = [*model.parameters(), *worker.weights.masters.values(), *optimizer.exp_avg.values()]
    held += [
        *optimizer.exp_avg_sq.values(),
        *(buffer for name, buffer in model.named_buffers() if "rotary" not in name),
    ]
    assert sum(tensor.nbytes for tensor in set(held)) == worker.memory.peaks["at rest"]
    assert {master.dtype for master in worker.weights.trainable.values()} == {torch.float32}


def test_it_needs_adapters_and_linear_layers(train, tmp_path):
    with pytest.raises(InputError, match="Set model.lora_rank=16"):
        train(NF4)
    with pytest.raises(InputError, match="no plain linear layers"):
        train(LORA, NF4, f"model.path={tiny.save_model(tmp_path / 'gpt2', 'gpt2')}")
