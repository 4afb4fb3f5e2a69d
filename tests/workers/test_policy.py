"""The shared-prefix path against transformers' own forward on each whole row, in values and gradients."""

import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from orarl.errors import InputError
from orarl.models import Family
from orarl.models.settings import ModelConfig
from orarl.types import Prompt
from orarl.workers.backends import Backend
from orarl.workers.backends.cpu import linear
from orarl.workers.model import attention, building, head, indexed
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import Replies
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import Weights
from tests.helpers import tiny
from tests.helpers.policies import INDEXER, LINEAR, PER_ROW, SHARED, assert_matches_plain_model, make_groups, row_by_row


@pytest.fixture(params=["blas", "onednn", "both"])
def library(request, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN", request.param != "blas" and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(linear, "MKL_KEEPS_UP", request.param == "both")
    monkeypatch.setattr(linear, "MIN_WIDE_OUTPUTS", 40)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", SHARED)
def test_shared_prefix(kind, checkpointing):
    assert assert_matches_plain_model(kind, SHARED[kind], checkpointing=checkpointing).shares_prefix


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kept", [(0, 2, 4, 5), range(8)])
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "qwen4_text", "gemma4_text", "lfm3"])
def test_a_kept_prefill_gives_the_same_gradients(kind, kept, checkpointing):
    assert_matches_plain_model(kind, SHARED[kind], kept=kept, checkpointing=checkpointing)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_lean_blocks_gather_gradients_over_passes_and_leave_frozen_weights(kind, checkpointing, library):
    plain, groups = tiny.make_model(kind, **SHARED[kind], attention_bias=True).eval(), make_groups()
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(not name.endswith(("0.mlp.up_proj.weight", "1.input_layernorm.weight")))
        if parameter.ndim == 1:  # they start as ones and zeros, which would hide their being left out
            parameter.data += torch.randn_like(parameter) / 4
    policy = tiny.make_policy(copy.deepcopy(plain), checkpointing=checkpointing)
    for module in policy.model.model.layers:
        module.mlp.forward = None  # the stock block would call it
    for part in (groups[:1], groups[1:2], groups[2:]):  # a few rows, very few, and many
        ours, (theirs, _) = policy.score(part, Distribution()).log_probs, row_by_row(plain, part)
        torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=1e-5)
        (ours.sin().mean() + theirs.sin().mean()).backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (policy.model, plain)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)


def test_a_tied_embeddings_sparse_gradients_sum_to_the_dense_one(library):
    plain, groups = tiny.make_model(tie_word_embeddings=True).eval(), make_groups()
    policy = Weights(tiny.make_policy(copy.deepcopy(plain)), torch.device("cpu"), torch.float32).policy
    for part in (groups[:2], groups[2:]):
        (policy.score(part, Distribution()).log_probs.mean() + row_by_row(plain, part)[0].mean()).backward()
    ours, theirs = (model.get_input_embeddings() for model in (policy.model, plain))
    assert ours.sparse
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"mlp_bias": True}])
def test_an_unusual_llama_keeps_its_own_block(settings):
    policy = assert_matches_plain_model("llama", settings)
    assert "forward" not in vars(policy.model.model.layers[0])


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "qwen4_text"])
def test_blocks_of_queries_chunks_of_the_head_and_every_backends_attention(kind, backend, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_MASK_ROWS", 4)
    monkeypatch.setattr(attention, "MAX_MASK_ROWS", 4)
    monkeypatch.setattr("orarl.workers.backends.cpu.LONG_PROMPT_TOKENS", 4)
    monkeypatch.setattr(head, "MAX_CHUNK_LOGITS", 100)
    assert_matches_plain_model(kind, SHARED[kind], backend=backend)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_reference_backend_is_plain_autograd(kind):
    plain, work = tiny.make_model(kind, **SHARED[kind], tie_word_embeddings=True).eval(), make_groups()
    policy = Weights(tiny.make_policy(copy.deepcopy(plain), "reference"), torch.device("cpu"), torch.float32).policy
    parameters = list(policy.model.parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    ours = torch.autograd.grad(policy.score(work, Distribution()).log_probs.mean(), parameters)
    theirs = torch.autograd.grad(row_by_row(plain, work)[0].mean(), list(plain.parameters()))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    assert all((parameter.grad == 1).all() for parameter in parameters)


@pytest.mark.parametrize("kind", PER_ROW)
def test_other_models_take_the_per_row_path_and_say_so(kind, caplog):
    assert not assert_matches_plain_model(kind, PER_ROW[kind], checkpointing=True).shares_prefix
    assert caplog.text.count("cannot share a prompt") == 1


@pytest.mark.parametrize("budget", [92, 96])
def test_indexed_attention_is_dense_only_while_every_block_fits_its_budget(budget):
    """The longest row has 100 tokens before its last, and so one block too many for 96."""
    assert_matches_plain_model("qwen4_text", SHARED["qwen4_text"] | {"indexer_budget": budget})


def test_indexed_attention_within_its_budget_is_the_backends_dense_attention(monkeypatch):
    monkeypatch.setattr(indexed, "_choose_blocks", None)
    assert_matches_plain_model("qwen4_text", SHARED["qwen4_text"] | {"indexer_budget": 100})


def test_the_tests_indexer_changes_the_result():
    sparse, dense = (
        tiny.make_model("qwen4_text", **SHARED["qwen4_text"] | {"indexer_budget": budget}) for budget in (8, 1000)
    )
    gap = row_by_row(sparse, make_groups())[0] - row_by_row(dense, make_groups())[0]
    assert gap.abs().max() > 0.01


@pytest.mark.parametrize(("kind", "settings"), [("qwen4_text", LINEAR | INDEXER), ("gemma2", {})])
def test_our_attention_refuses_to_stand_in_for_a_layer_that_does_more(kind, settings):
    class Careless(Family):
        def can_share_prefix(self, config):
            return True

    policy = building.make_policy(tiny.make_model(kind, **settings), Careless(), Backend())
    with pytest.raises(InputError, match="actor.share_prefix=false"):
        policy.score(make_groups(), Distribution())


def test_the_padded_path_on_request():
    assert not assert_matches_plain_model("llama", {}, share_prefix=False).shares_prefix


def test_the_prompt_is_computed_once_and_the_last_layer_and_the_head_see_little_of_it():
    policy, seen = tiny.make_policy(tiny.make_model()), []
    for module in (*(layer.self_attn.o_proj for layer in policy.model.model.layers), policy.model.lm_head):
        module.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].shape[-2]))
    policy.score([Replies(Prompt(np.arange(20)), [[1, 2, 3], [4, 5, 6, 7], [1, 2, 3]])], Distribution())
    assert seen == [20 + 2 + 3, 1 + 2 + 3, 7]
    seen.clear()
    responses = [[*range(9), 1, 0], [*range(9), 2, 0]]
    policy.score([Replies(Prompt(np.array([*range(12), end])), responses) for end in (1, 2)], Distribution())
    assert seen == [12 + 2 * (1 + 9 + 2), 1 + 2 * (1 + 9 + 2), 2 * (9 + 4)]


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_a_kept_prefill_is_freed_without_a_backward_pass(kind):
    policy = tiny.make_policy(tiny.make_model(kind, **SHARED[kind]), checkpointing=True)
    segment = policy.encode([Prompt(np.arange(12)), Prompt(np.arange(20))])[0]
    memory = weakref.ref(segment.state[1][0].untyped_storage())
    del segment
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("rows", [1, 20, 200])
def test_cpu_linear(rows, library):
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(24, 40), torch.randn(2, rows, 24, requires_grad=True)
    fast = copy.deepcopy(plain)
    linear.use_cpu_linears(fast)
    results = [
        (layer(x), torch.autograd.grad(layer(x).sin().mean(), [x, *layer.parameters()])) for layer in (fast, plain)
    ]
    torch.testing.assert_close(*results)


def test_the_model_side_imports_without_verl_or_ray():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['verl', 'ray', 'tensordict', 'hydra', 'omegaconf']))"
    subprocess.run([sys.executable, "-c", f"{blocked}; import orarl.workers.worker"], check=True)


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_the_head_sees_only_the_tokens_that_are_wanted(backend, monkeypatch):
    policy, seen = tiny.make_policy(tiny.make_model(), backend), []
    replies = Replies(Prompt(np.arange(20)), [[1, 2, 3], [4, 5, 6, 7], [1, 2, 3]])
    whole, plain = policy.score([replies], Distribution()).log_probs, policy.backend.score_tokens
    monkeypatch.setattr(policy.backend, "score_tokens", lambda *given: seen.append(len(given[1])) or plain(*given))
    wanted = [[1, 0, 0], [0, 0, 0, 0], [1, 0, 1]]
    some = policy.score([replies._replace(score_masks=wanted)], Distribution()).log_probs
    torch.testing.assert_close(some, whole * torch.tensor(sum(wanted, [])))
    assert seen == [2]


def test_a_loaded_model_has_no_kernels_from_the_hub(model_dir):
    """Those that transformers picks for a model in eval mode have no backward pass."""
    assert not load_model(str(model_dir), ModelConfig()).use_kernels
