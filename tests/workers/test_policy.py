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
from orarl.workers.backends import Backend, cpu
from orarl.workers.backends.cpu import linear
from orarl.workers.model import attention, building, head, indexed
from orarl.workers.model.head import Distribution
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.weights.loading import load_model
from orarl.workers.weights.local import Weights
from tests.helpers import tiny
from tests.helpers.policies import (
    PER_ROW,
    SHARED,
    assert_matches_plain_model,
    assert_same_gradients,
    assert_same_scores,
    make_groups,
    row_by_row,
)


@pytest.fixture(params=["blas", "onednn", "both"])
def each_cpu_library(request, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN", request.param != "blas" and torch.backends.mkldnn.is_available())
    monkeypatch.setattr(linear, "MKL_KEEPS_UP", request.param == "both")
    monkeypatch.setattr(linear, "MIN_WIDE_OUTPUTS", 40)


def make_unsharded_policy(model, backend):
    """Return a policy on a copy of the model, after the changes that a single process makes to it."""
    policy = tiny.make_policy(copy.deepcopy(model), backend)
    return Weights(policy, torch.device("cpu"), torch.float32).policy


def with_indexer_budget(budget):
    return SHARED["qwen4_text"] | {"indexer_budget": budget}


def count_tokens_per_layer(groups):
    """Return how many tokens reach the attention output of each of two layers, and then the LM head."""
    policy = tiny.make_policy(tiny.make_model())
    counts = []
    for layer in policy.model.model.layers:
        layer.self_attn.o_proj.register_forward_hook(lambda module, inputs, output: counts.append(len(inputs[0])))
    score_tokens = policy.backend.score_tokens

    def counting_score_tokens(lm_head, hidden, *others):
        counts.append(len(hidden))
        return score_tokens(lm_head, hidden, *others)

    policy.backend.score_tokens = counting_score_tokens
    policy.score(groups, Distribution())
    return counts


# Every path equals the plain model


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", SHARED)
def test_the_shared_prefix_path_equals_the_plain_model(kind, checkpointing):
    policy = assert_matches_plain_model(kind, SHARED[kind], checkpointing=checkpointing)
    assert policy.shares_prefix


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("prefilled", [(0, 2, 4, 5), range(8)])
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "qwen4_text", "gemma4_text", "lfm3"])
def test_a_kept_prefill_gives_the_same_gradients(kind, prefilled, checkpointing):
    assert_matches_plain_model(kind, SHARED[kind], prefilled=prefilled, checkpointing=checkpointing)


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "qwen4_text"])
def test_chunks_of_queries_and_of_logits_change_nothing_on_any_backend(kind, backend, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_MASK_ROWS", 4)
    monkeypatch.setattr(attention, "MAX_MASK_ROWS", 4)
    monkeypatch.setattr(cpu, "LONG_PROMPT_TOKENS", 4)
    monkeypatch.setattr(head, "MAX_CHUNK_LOGITS", 100)
    assert_matches_plain_model(kind, SHARED[kind], backend=backend)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_reference_backend_is_plain_autograd_and_leaves_grad_alone(kind):
    plain = tiny.make_model(kind, **SHARED[kind], tie_word_embeddings=True).eval()
    policy = make_unsharded_policy(plain, "reference")
    parameters = list(policy.model.parameters())
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)

    log_probs = policy.score(make_groups(), Distribution()).log_probs
    plain_log_probs, _ = row_by_row(plain, make_groups())
    actual = torch.autograd.grad(log_probs.mean(), parameters)
    expected = torch.autograd.grad(plain_log_probs.mean(), list(plain.parameters()))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
    assert all((parameter.grad == 1).all() for parameter in parameters)


@pytest.mark.parametrize("kind", PER_ROW)
def test_a_model_that_cannot_share_prefixes_takes_the_padded_path_with_one_warning(kind, caplog):
    policy = assert_matches_plain_model(kind, PER_ROW[kind], checkpointing=True)
    assert not policy.shares_prefix
    warnings = [record for record in caplog.records if record.name == building.__name__]
    assert len(warnings) == 1
    assert kind in warnings[0].getMessage()


def test_the_padded_path_can_be_asked_for():
    policy = assert_matches_plain_model("llama", {}, share_prefix=False)
    assert not policy.shares_prefix


@pytest.mark.parametrize(("kind", "settings"), [("qwen4_text", SHARED["qwen4_text"]), ("gemma2", {})])
def test_our_attention_refuses_to_stand_in_for_a_layer_that_does_more(kind, settings):
    class CarelessFamily(Family):
        def can_share_prefix(self, config):
            return True

    policy = building.make_policy(tiny.make_model(kind, **settings), CarelessFamily(), Backend())
    with pytest.raises(InputError, match="actor.share_prefix=false"):
        policy.score(make_groups(), Distribution())


# Sparse attention


@pytest.mark.parametrize("budget", [92, 96])
def test_indexed_attention_is_dense_only_while_every_block_fits_its_budget(budget):
    # The longest row has 100 tokens before its last, and so one block too many for 96.
    assert_matches_plain_model("qwen4_text", with_indexer_budget(budget))


def test_indexed_attention_chooses_no_blocks_within_its_budget(monkeypatch):
    monkeypatch.delattr(indexed, "_choose_blocks")
    assert_matches_plain_model("qwen4_text", with_indexer_budget(100))


def test_the_indexer_of_these_tests_changes_the_result():
    sparse, _ = row_by_row(tiny.make_model("qwen4_text", **with_indexer_budget(8)), make_groups())
    dense, _ = row_by_row(tiny.make_model("qwen4_text", **with_indexer_budget(1000)), make_groups())
    assert (sparse - dense).abs().max() > 0.01


# The CPU backend


@pytest.mark.parametrize("rows", [1, 20, 200])
def test_the_cpu_linear_layer_equals_torchs(rows, each_cpu_library):
    torch.manual_seed(0)
    plain = torch.nn.Linear(24, 40)
    x = torch.randn(2, rows, 24, requires_grad=True)
    fast = copy.deepcopy(plain)
    linear.use_cpu_linears(fast)

    def gradients(layer):
        return torch.autograd.grad(layer(x).sin().mean(), [x, *layer.parameters()])

    torch.testing.assert_close(fast(x), plain(x))
    torch.testing.assert_close(gradients(fast), gradients(plain))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_lean_blocks_accumulate_gradients_and_leave_frozen_weights_alone(kind, checkpointing, each_cpu_library):
    plain = tiny.make_model(kind, **SHARED[kind], attention_bias=True).eval()
    for name, parameter in plain.named_parameters():
        is_frozen = name.endswith(("0.mlp.up_proj.weight", "1.input_layernorm.weight"))
        parameter.requires_grad_(not is_frozen)
        if parameter.ndim == 1:  # they start as ones and zeros, which would hide their being left out
            parameter.data += torch.randn_like(parameter) / 4
    policy = tiny.make_policy(copy.deepcopy(plain), checkpointing=checkpointing)
    for layer in policy.model.model.layers:
        layer.mlp.forward = None  # the stock layer would call it

    groups = make_groups()
    for micro_batch in (groups[:1], groups[1:2], groups[2:]):  # a few tokens, very few, and many
        log_probs = policy.score(micro_batch, Distribution()).log_probs
        plain_log_probs, _ = row_by_row(plain, micro_batch)
        assert_same_scores(log_probs, plain_log_probs)
        log_probs.sin().mean().backward()
        plain_log_probs.sin().mean().backward()
    assert_same_gradients(policy.model, plain)


def test_the_sparse_gradients_of_a_tied_embedding_sum_to_the_dense_one(each_cpu_library):
    plain = tiny.make_model(tie_word_embeddings=True).eval()
    policy = make_unsharded_policy(plain, "cpu")
    groups = make_groups()
    for micro_batch in (groups[:2], groups[2:]):
        policy.score(micro_batch, Distribution()).log_probs.mean().backward()
        plain_log_probs, _ = row_by_row(plain, micro_batch)
        plain_log_probs.mean().backward()
    assert policy.model.get_input_embeddings().sparse
    assert_same_gradients(policy.model.get_input_embeddings(), plain.get_input_embeddings())


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"mlp_bias": True}])
def test_an_unusual_llama_keeps_its_stock_layers(settings):
    policy = assert_matches_plain_model("llama", settings)
    assert "forward" not in vars(policy.model.model.layers[0])


# The work that is saved


def test_a_prompt_and_equal_responses_are_computed_once():
    group = ResponseGroup(Prompt(np.arange(20)), [[1, 2, 3], [4, 5, 6, 7], [1, 2, 3]])
    first_layer, last_layer, lm_head = count_tokens_per_layer([group])
    assert first_layer == 20 + 2 + 3
    assert last_layer == 1 + 2 + 3
    assert lm_head == 3 + 4


def test_common_openings_of_prompts_and_of_responses_are_computed_once():
    responses = [[*range(9), 1, 0], [*range(9), 2, 0]]
    groups = [ResponseGroup(Prompt(np.array([*range(12), last_token])), responses) for last_token in (1, 2)]
    first_layer, last_layer, lm_head = count_tokens_per_layer(groups)
    assert first_layer == 12 + 2 * (1 + 9 + 2)
    assert last_layer == 1 + 2 * (1 + 9 + 2)
    assert lm_head == 2 * (9 + 4)


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_the_head_skips_the_tokens_outside_the_score_masks(backend, monkeypatch):
    policy = tiny.make_policy(tiny.make_model(), backend)
    group = ResponseGroup(Prompt(np.arange(20)), [[1, 2, 3], [4, 5, 6, 7], [1, 2, 3]])
    all_log_probs = policy.score([group], Distribution()).log_probs

    scored_counts = []
    score_tokens = policy.backend.score_tokens

    def counting_score_tokens(lm_head, hidden, *others):
        scored_counts.append(len(hidden))
        return score_tokens(lm_head, hidden, *others)

    monkeypatch.setattr(policy.backend, "score_tokens", counting_score_tokens)
    masks = [[1, 0, 0], [0, 0, 0, 0], [1, 0, 1]]
    masked_log_probs = policy.score([group._replace(score_masks=masks)], Distribution()).log_probs
    torch.testing.assert_close(masked_log_probs, all_log_probs * torch.from_numpy(np.concatenate(masks)))
    assert scored_counts == [2]


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_a_kept_prefill_is_freed_without_a_backward_pass(kind):
    policy = tiny.make_policy(tiny.make_model(kind, **SHARED[kind]), checkpointing=True)
    segment = policy.encode([Prompt(np.arange(12)), Prompt(np.arange(20))])[0]
    keys_memory = weakref.ref(segment.state[1].keys.untyped_storage())
    del segment
    gc.collect()
    assert keys_memory() is None


# Loading


def test_the_model_side_imports_without_verl_or_ray():
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['verl', 'ray', 'tensordict', 'hydra', 'omegaconf']))"
    subprocess.run([sys.executable, "-c", f"{block_imports}; import orarl.workers.worker"], check=True)


def test_a_loaded_model_has_no_kernels_from_the_hub(model_dir):
    # Those that transformers picks for a model in eval mode have no backward pass.
    assert not load_model(str(model_dir), ModelConfig()).use_kernels
