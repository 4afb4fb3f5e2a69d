"""The `cpu` backend's head, attention, LoRA and bfloat16, each against plain autograd."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from orarl.models.settings import ModelConfig
from orarl.workers.backends import Backend, CpuBackend, device
from orarl.workers.backends.cpu import attention, decode_weights, head, linear
from orarl.workers.model.head import Distribution, Entropy, Head
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.settings import ActorConfig
from orarl.workers.weights import optimizer
from orarl.workers.weights.local import Weights
from orarl.workers.weights.lora import adapters_off, add_adapters
from tests.helpers import tiny
from tests.helpers.policies import assert_same_gradients, assert_same_scores, make_groups, row_by_row
from tests.helpers.sampling import SAMPLING, engine, requests

CPU = torch.device("cpu")
LEAN_KINDS = ["llama", "qwen2", "qwen3"]  # plain, with biases, and with norms on queries and keys


def relative_gap(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("entropy", [Entropy.SAMPLE, Entropy.EXACT])
@pytest.mark.parametrize("rows", [0, 3, 50])
@pytest.mark.parametrize("distribution", [Distribution(), Distribution(temperature=0.7, top_p=0.8, banned=(2, 38, 39))])
def test_the_head_equals_the_plain_one_over_two_backward_passes(monkeypatch, distribution, rows, entropy):
    monkeypatch.setattr(head, "CHUNK_ROWS", 16)
    monkeypatch.setattr(head, "PIECE_LOGITS", 200)
    targets = torch.arange(rows) % 30 + 3  # none is banned

    def run(backend):
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 40, bias=False)
        hidden = (3 * torch.randn(rows, 8)).requires_grad_()
        for _ in range(2):
            scores = backend.score_tokens(Head(layer), hidden, targets, distribution, entropy)
            scores.log_probs.sin().sum().backward()
        return scores, hidden.grad, layer.weight.grad

    torch.testing.assert_close(run(CpuBackend()), run(Backend()), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
def test_attention_has_the_plain_gradients_even_where_scores_are_large(monkeypatch, masked, dtype, tolerance):
    monkeypatch.setattr(attention, "CHUNK_QUERIES", 8)
    torch.manual_seed(0)
    n_keys = 30 if masked else 21
    query = torch.randn(1, 6, 21, 16)
    key = torch.randn(1, 2, n_keys, 16)
    query[..., 0] = 16  # with the next line, this adds 64 to every score, where bfloat16 has steps of 0.5
    key[..., 0] = 16
    inputs = [tensor.to(dtype).requires_grad_() for tensor in (query, key, torch.randn(1, 2, n_keys, 16))]
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    mask = torch.full((21, n_keys), -torch.inf).triu(10) if masked else None
    grad = torch.randn(1, 21, 6, 16).to(dtype)

    attention.attend(*inputs, 0.25, mask.to(dtype) if masked else None).backward(grad)
    expected = F.scaled_dot_product_attention(*exact, mask, is_causal=not masked, scale=0.25, enable_gqa=True)
    expected.transpose(1, 2).backward(grad.float())
    for actual, wanted in zip(inputs, exact, strict=True):
        assert relative_gap(actual.grad[..., 1:], wanted.grad[..., 1:]) < tolerance


@pytest.mark.parametrize("offset", [0, 16])
def test_a_decode_steps_attention_equals_the_plain_one_even_where_scores_are_large(offset):
    torch.manual_seed(0)
    query = torch.randn(5, 2, 3, 16).bfloat16()
    key, value = torch.randn(2, 5, 2, 40, 16).bfloat16()[:, :, :, :30]
    query[..., 0] = offset
    key[..., 0] = offset
    mask = torch.full((5, 1, 1, 30), -3e4).bfloat16()
    for row in range(5):
        mask[row, :, :, : 6 * row + 1] = 0
    output, log_sum_exp = attention.attend_with_lse(query, key, value, mask, 0.25)
    expected_output, expected_log_sum_exp = Backend().attend_with_lse(query, key, value.float(), mask, 0.25)
    assert relative_gap(output, expected_output) < 0.01
    torch.testing.assert_close(log_sum_exp, expected_log_sum_exp, atol=0.02, rtol=0)


def model_with_adapters(kind, targets):
    model = tiny.make_model(kind).eval()
    add_adapters(model, ModelConfig(lora_rank=3, lora_targets=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize("targets", [[], ["k_proj", "down_proj"]])
@pytest.mark.parametrize("kind", LEAN_KINDS)
def test_lean_blocks_with_lora_equal_pefts_layers(kind, targets):
    plain = model_with_adapters(kind, targets)
    policy = tiny.make_policy(copy.deepcopy(plain))
    assert all(hasattr(layer, "joinable_layers") for layer in policy.model.get_decoder().layers)

    log_probs = policy.score(make_groups(), Distribution()).log_probs
    expected, _ = row_by_row(plain, make_groups())
    assert_same_scores(log_probs, expected)
    log_probs.sin().mean().backward()
    expected.sin().mean().backward()
    assert_same_gradients(policy.model, plain)

    with torch.no_grad(), adapters_off(policy), adapters_off(plain):
        assert_same_scores(policy.score(make_groups(), Distribution()).log_probs, row_by_row(plain, make_groups())[0])


@pytest.mark.parametrize("targets", [[], ["k_proj", "down_proj"]])
@pytest.mark.parametrize("kind", [*LEAN_KINDS, "starcoder2"])
def test_decoding_with_lora_equals_pefts_layers(kind, targets):
    if kind == "starcoder2":  # it has no lean blocks, and no gate
        targets = targets[:1]
    model = model_with_adapters(kind, targets)
    completions = engine(model).generate(requests(), SAMPLING)
    rows = [ResponseGroup(request.prompt, [done.ids]) for request, done in zip(requests(), completions, strict=True)]
    expected, _ = row_by_row(model, rows, SAMPLING.distribution.temperature)
    assert [value for done in completions for value in done.log_probs] == pytest.approx(expected.tolist(), abs=1e-4)


def gradients_of(model, backend, dtype, passes=1):
    """Return the weights, after `passes` backward passes over the same rows."""
    weights = Weights(tiny.make_policy(copy.deepcopy(model), backend), CPU, dtype)
    for _ in range(passes):
        log_probs = weights.policy.score(make_groups(), Distribution()).log_probs
        weights.backward([(log_probs * torch.linspace(-1, 2, len(log_probs))).mean() / passes])
    return weights


def flat_gradient(weights):
    return torch.cat([weights.gradient(name).float().flatten() for name in weights.trainable])


@pytest.mark.parametrize("passes", [1, 4, 24])
@pytest.mark.parametrize("kind", LEAN_KINDS)
def test_bfloat16_gradients_are_as_near_to_float32s_as_plain_autograds(monkeypatch, kind, passes):
    monkeypatch.setattr(linear, "ONEDNN_BFLOAT16", True)
    model = tiny.make_model(kind, tie_word_embeddings=True)
    exact = flat_gradient(gradients_of(model, "reference", torch.float32))
    plain_gap = relative_gap(flat_gradient(gradients_of(model, "reference", torch.bfloat16)), exact)
    assert relative_gap(flat_gradient(gradients_of(model, "cpu", torch.bfloat16, passes)), exact) < 1.3 * plain_gap


@pytest.mark.parametrize(("passes", "dtype"), [(4, torch.bfloat16), (5, torch.float32)])
def test_only_a_long_update_makes_a_float32_gradient(passes, dtype):
    weights = gradients_of(tiny.make_model(), "cpu", torch.bfloat16, passes)
    assert {weights.gradient(name).dtype for name in weights.trainable} == {dtype}


def test_the_optimiser_takes_the_same_step_on_pieces_of_a_bfloat16_gradient(monkeypatch):
    monkeypatch.setattr(optimizer, "PIECE_VALUES", 100)
    model = tiny.make_model()
    rounded = gradients_of(model, "cpu", torch.bfloat16)
    whole = gradients_of(model, "cpu", torch.bfloat16)
    for name, master in whole.trainable.items():
        master.grad = whole.gradient(name).float()
    norms = [optimizer.Optimizer(weights, ActorConfig(max_grad_norm=0.01)).step(1e-2) for weights in (rounded, whole)]
    assert norms[0] == pytest.approx(norms[1])
    torch.testing.assert_close(rounded.masters, whole.masters)


@pytest.mark.parametrize("trains", [False, True])
def test_packed_bfloat16_weights_decode_as_the_update_scores(monkeypatch, trains):
    monkeypatch.setattr(decode_weights, "MIN_PACKED_SIDE", 1)
    subject = engine(tiny.make_model("qwen2").requires_grad_(trains))
    policy = subject.weights.policy.to(torch.bfloat16)
    completions = subject.generate(requests(), SAMPLING)
    rows = [ResponseGroup(request.prompt, [done.ids]) for request, done in zip(requests(), completions, strict=True)]
    sampled = torch.tensor([value for done in completions for value in done.log_probs])
    assert (policy.score(rows, SAMPLING.distribution).log_probs - sampled).abs().mean() < 0.03


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_auto_follows_the_processor_and_a_run_that_began_in_float32_stays(
    train, monkeypatch, caplog, has_bfloat16, dtype
):
    monkeypatch.setattr(device, "cpu_has_bfloat16", lambda: has_bfloat16)
    train("model.dtype=auto", "trainer.steps=1", folder="run")
    monkeypatch.setattr(device, "cpu_has_bfloat16", lambda: True)
    train("model.dtype=auto", "trainer.steps=2", folder="run")
    assert caplog.text.count(f"Training on the CPU, in {dtype}") == 2


def test_bitsandbytes_is_imported_without_the_hubs_kernels():
    program = """
import os, sys, kernels
from orarl.workers.weights.hub_kernels import import_bitsandbytes_offline
kernels.get_kernel = lambda *args, **kwargs: os._exit(1)
import_bitsandbytes_offline()
print("bitsandbytes" in sys.modules, sys.modules["kernels"] is kernels)
"""
    pytest.importorskip("kernels")
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["True", "True"]
    assert "kernels" not in result.stderr
