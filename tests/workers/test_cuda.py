"""The `cuda` backend as far as it runs on a CPU. tests/gpu has its kernels."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from orarl.models.settings import ModelConfig
from orarl.types import Prompt
from orarl.workers import backend_check
from orarl.workers.backends import Backend, CudaBackend, FlashBackend, backends_for
from orarl.workers.backends.cuda import head
from orarl.workers.model.head import Distribution, Entropy, Head
from orarl.workers.model.policy import ResponseGroup
from tests.helpers import tiny
from tests.helpers.operations import OperationLog
from tests.helpers.packed_backend import PackedBackend
from tests.helpers.policies import (
    SHARED,
    assert_matches_plain_model,
    assert_same_gradients,
    assert_same_scores,
    row_by_row,
)

CPU = torch.device("cpu")


# Linear attention


@pytest.mark.parametrize(("prefilled", "checkpointing"), [((), False), ((0, 2, 4, 5), True), (range(8), False)])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen4_text"])
def test_sequences_that_lie_end_to_end_equal_the_plain_model(kind, prefilled, checkpointing):
    backend = PackedBackend()
    assert_matches_plain_model(kind, SHARED[kind], backend=backend, prefilled=prefilled, checkpointing=checkpointing)


# Compiled blocks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "qwen4_text"])
def test_blocks_are_compiled_once_for_all_layers_and_trees(kind, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    torch.compiler.reset()
    plain = tiny.make_model(kind, **SHARED[kind]).eval()
    policy = tiny.make_policy(copy.deepcopy(plain), CudaBackend(compiles=True), checkpointing=True)
    generator = np.random.default_rng(0)

    compiled_frames = []
    for n_prompts, n_responses in [(2, 3), (1, 1), (5, 2), (3, 8), (9, 4)]:
        groups = []
        for _ in range(n_prompts):
            responses = [generator.integers(0, 21, 5 + index).tolist() for index in range(n_responses)]
            groups.append(ResponseGroup(Prompt(generator.integers(0, 21, 37)), responses))
        log_probs = policy.score(groups, Distribution()).log_probs
        plain_log_probs, _ = row_by_row(plain, groups)
        assert_same_scores(log_probs, plain_log_probs)
        log_probs.sin().mean().backward()
        plain_log_probs.sin().mean().backward()
        compiled_frames.append(counter.frame_count)

    assert_same_gradients(policy.model, plain, atol=1e-4, rtol=1e-3)
    assert compiled_frames[0] > 0
    assert compiled_frames[-1] == compiled_frames[0]


# The fused head


@pytest.mark.parametrize("entropy", Entropy)
@pytest.mark.parametrize("rows", [0, 3, 50])
@pytest.mark.parametrize("distribution", [Distribution(), Distribution(temperature=0.7, top_p=0.8, banned=(2, 38, 39))])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_the_fused_head_equals_the_plain_one(monkeypatch, softcap, distribution, rows, entropy):
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 4)
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 40, bias=False)
    hidden = (3 * torch.randn(rows, 8)).requires_grad_()
    targets = torch.arange(rows) % 30 + 3  # none is banned

    def run(backend):
        scores = backend.score_tokens(Head(layer, softcap), hidden, targets, distribution, entropy)
        loss = (scores.log_probs.sin() + scores.entropy.cos()).sum()
        return scores, torch.autograd.grad(loss, [hidden, layer.weight])

    scores, gradients = run(CudaBackend())
    expected_scores, expected_gradients = run(Backend())
    torch.testing.assert_close(scores, expected_scores, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_the_fused_head_holds_a_few_chunks_of_logits_and_one_gradient_of_its_weight(monkeypatch):
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 1)
    layer = torch.nn.Linear(2, 500, bias=False)
    hidden = torch.randn(64, 2)
    with OperationLog() as log:
        scores = CudaBackend().score_tokens(Head(layer), hidden, torch.arange(64), Distribution(), Entropy.EXACT)
        scores.log_probs.sum().backward()
    all_logits_bytes = 64 * 500 * 4
    assert log.peak_bytes < 0.6 * all_logits_bytes
    assert log.names.count("addmm_") == head.N_CHUNKS


# Choosing a backend


def describe_backends(name, dtype):
    return [(type(backend), str(backend)) for backend in backends_for(name, "cuda", dtype)]


def test_auto_tries_flash_attention_for_bfloat16_and_falls_back_on_the_reference():
    assert describe_backends("auto", torch.bfloat16) == [
        (FlashBackend, "cuda (compiled)"),
        (FlashBackend, "cuda"),
        (Backend, "reference"),
    ]


def test_float32_does_not_use_flash_attention():
    assert describe_backends("cuda", torch.float32) == [(CudaBackend, "cuda (compiled)")]


@pytest.mark.parametrize("kind", ["qwen4_text", "gemma4_text", "lfm3"])
def test_a_sound_backend_passes_its_check_on_a_model_with_several_layer_types(kind):
    config = tiny.make_model(kind, **SHARED[kind]).config
    backend = PackedBackend()
    assert backend_check.choose_backend([backend, Backend()], config, ModelConfig(), CPU, torch.float32) is backend


class MissingKernel(PackedBackend):
    def attend_pack(self, *_):
        raise RuntimeError("no kernel image is available\nfor execution on the device")


class WrongValues(PackedBackend):
    def attend_pack(self, pack, layer, query, key, value, scale, window):
        return super().attend_pack(pack, layer, query, key, value, scale, window=9)


class WrongGradients(PackedBackend):
    """Its outputs are right, and its keys' gradient is 7% short, as when log-sum-exps are merged through autograd."""

    def attend_pack(self, pack, layer, query, key, value, scale, window):
        key = 0.93 * key + 0.07 * key.detach()
        return super().attend_pack(pack, layer, query, key, value, scale, window)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("settings", [ModelConfig(), ModelConfig(lora_rank=2, quantize="nf4")])
def test_auto_says_why_a_backend_fails_its_check_and_takes_the_next(kind, settings, caplog, monkeypatch):
    monkeypatch.setattr(backend_check, "release_memory", lambda: None)
    config = tiny.make_model(kind, **SHARED[kind]).config
    rng_state = torch.get_rng_state()
    sound_backend = PackedBackend()
    candidates = [MissingKernel(), WrongValues(), WrongGradients(), sound_backend, Backend()]

    assert backend_check.choose_backend(candidates, config, settings, CPU, torch.float32) is sound_backend
    missing_kernel, wrong_values, wrong_gradients = caplog.messages
    assert "(RuntimeError: no kernel image is available)" in missing_kernel
    assert "log-probs" in wrong_values
    assert ".weight" in wrong_gradients
    assert "7%" in wrong_gradients
    assert torch.get_rng_state().equal(rng_state)


def test_a_model_that_amplifies_rounding_gets_a_wider_limit(monkeypatch):
    monkeypatch.setattr(backend_check, "MAX_LOG_PROB_GAP", 0)
    monkeypatch.setattr(backend_check, "MAX_RELATIVE_GRADIENT_GAP", 0)
    config = tiny.make_model("gemma4_text", **SHARED["gemma4_text"]).config
    backend = PackedBackend()
    assert backend_check.choose_backend([backend, Backend()], config, ModelConfig(), CPU, torch.bfloat16) is backend
