"""The `cuda` backend without a GPU: on stand-in kernels for its values, and on the meta device for its counts."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from orarl.models.settings import ModelConfig
from orarl.types import Prompt
from orarl.workers import trial
from orarl.workers.backends import Backend, CudaBackend, FlashBackend, backends_for
from orarl.workers.backends.cuda import head
from orarl.workers.model.head import Distribution, Entropy, Head
from orarl.workers.model.policy import Replies
from tests.helpers import tiny
from tests.helpers.stand_ins import FlashOnCpu
from tests.workers.test_head import Watch
from tests.helpers.policies import SHARED, assert_matches_plain_model, row_by_row
from tests.helpers.sampling import SAMPLING, engine, ids, requests

KINDS = "qwen3", "gemma4_text", "qwen3_5_text", "qwen4_text", "lfm3"


@pytest.mark.parametrize(("kept", "checkpointing"), [((), False), ((0, 2, 4, 5), True), (range(8), False)])
@pytest.mark.parametrize("kind", KINDS)
def test_one_call_for_the_whole_tree_gives_the_plain_models_values_and_gradients(kind, kept, checkpointing):
    assert_matches_plain_model(kind, SHARED[kind], backend=FlashOnCpu(), kept=kept, checkpointing=checkpointing)


@pytest.mark.parametrize("kind", KINDS)
def test_its_samples_are_those_of_the_reference(kind):
    model = tiny.make_model(kind, **SHARED[kind])
    ours, theirs = (engine(model, backend=own).generate(requests(), SAMPLING) for own in (FlashOnCpu(), "reference"))
    assert ids(ours) == ids(theirs)


@pytest.mark.parametrize("entropy", Entropy)
@pytest.mark.parametrize("rows", [0, 3, 50])
@pytest.mark.parametrize("distribution", [Distribution(), Distribution(0.7, 0.8, banned=(2, 38, 39))])
@pytest.mark.parametrize("softcap", [None, 1.5])
def test_the_fused_head_is_the_plain_one(monkeypatch, softcap, distribution, rows, entropy):
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 4)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 40, bias=False), (3 * torch.randn(rows, 8)).requires_grad_()
    results = []
    for backend in (CudaBackend(), Backend()):
        scores = backend.score_tokens(Head(layer, softcap), hidden, torch.arange(rows) % 30 + 3, distribution, entropy)
        loss = (scores.log_probs.sin() + scores.entropy.cos()).sum()
        results.append((scores, torch.autograd.grad(loss, [hidden, layer.weight])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_fused_head_holds_a_few_chunks_of_logits_and_one_gradient_of_its_weight(monkeypatch):
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 1)
    layer, hidden = torch.nn.Linear(2, 500, bias=False), torch.randn(64, 2)
    with Watch() as watch:
        scores = CudaBackend().score_tokens(Head(layer), hidden, torch.arange(64), Distribution(), Entropy.EXACT)
        scores.log_probs.sum().backward()
    assert watch.peak < 64 * 500 * 4 * 0.6 and watch.names.count("addmm_") == 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text", "qwen4_text"])
def test_blocks_are_compiled_once_for_all_layers_and_trees(kind, monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    torch.compiler.reset()
    plain, generator, counts = tiny.make_model(kind, **SHARED[kind]).eval(), np.random.default_rng(0), []
    policy = tiny.make_policy(copy.deepcopy(plain), FlashOnCpu(compiles=True), checkpointing=True)
    for prompts, rows in [(2, 3), (1, 1), (5, 2), (3, 8), (9, 4)]:
        responses = [[generator.integers(0, 21, 5 + n).tolist() for n in range(rows)] for _ in range(prompts)]
        work = [Replies(Prompt(generator.integers(0, 21, 37)), own) for own in responses]
        ours, (theirs, _) = policy.score(work, Distribution()).log_probs, row_by_row(plain, work)
        torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)
        (ours.sin().mean() + theirs.sin().mean()).backward()
        counts.append(counter.frame_count)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (policy.model, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert 0 < counts[0] == counts[-1]


def test_heads_that_are_too_wide_for_flash_attention_take_the_plain_call(monkeypatch):
    monkeypatch.setattr("orarl.workers.backends.cuda.attention.MAX_HEAD_SIZE", 8)
    assert_matches_plain_model("gemma4_text", SHARED["gemma4_text"], backend=FlashOnCpu(), kept=(0, 2))


@pytest.mark.parametrize("kind", ["qwen4_text", "gemma4_text", "lfm3"])
def test_the_check_of_a_backend_builds_one_layer_of_each_kind(kind):
    config = tiny.make_model(kind, **SHARED[kind]).config
    candidates = [FlashOnCpu(), Backend()]
    chosen = trial.first_that_agrees(candidates, config, ModelConfig(), torch.device("cpu"), torch.float32)
    assert chosen is candidates[0]


def test_flash_attention_is_chosen_for_bfloat16_alone():
    def kinds(*asked):
        return [(type(backend), str(backend)) for backend in backends_for(*asked)]

    compiled = "cuda (compiled)"
    assert kinds("auto", "cuda", torch.bfloat16) == [
        (FlashBackend, compiled),
        (FlashBackend, "cuda"),
        (Backend, "reference"),
    ]
    assert kinds("cuda", "cuda", torch.float32) == [(CudaBackend, compiled)]


class Leaky(FlashOnCpu):
    """Its outputs are right, and its keys' gradient is 7% short, as when log-sum-exps are merged through autograd."""

    def attend_pack(self, pack, layer, query, key, *rest):
        return super().attend_pack(pack, layer, query, 0.93 * key + 0.07 * key.detach(), *rest)


class Blind(FlashOnCpu):
    def attend_pack(self, pack, layer, query, key, value, scale, window):
        return super().attend_pack(pack, layer, query, key, value, scale, 9)


class Missing(FlashOnCpu):
    def attend_pack(self, *_):
        raise RuntimeError("no kernel image is available\nfor execution on the device")


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("settings", [ModelConfig(), ModelConfig(lora_rank=2, quantize="nf4")])
def test_auto_says_why_a_backend_fails_its_check_and_takes_the_next(kind, settings, caplog, monkeypatch):
    monkeypatch.setattr(trial, "release_memory", lambda: None)
    config, state = tiny.make_model(kind, **SHARED[kind]).config, torch.get_rng_state()
    candidates = [Missing(), Blind(), Leaky(), FlashOnCpu(), Backend()]
    assert trial.first_that_agrees(candidates, config, settings, torch.device("cpu"), torch.float32) is candidates[3]
    reasons = "RuntimeError: no kernel image is available)", "log-probs are off", "weight is off by 7%"
    assert all(reason in message for reason, message in zip(reasons, caplog.messages, strict=True))
    assert torch.get_rng_state().equal(state)
