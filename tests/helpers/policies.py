"""Tiny models of every family, and transformers' own forward on whole rows, with which our fast paths are compared."""

import copy

import numpy as np
import torch

from orarl import versions
from orarl.models import FAMILIES
from orarl.types import Prompt
from orarl.workers.model.head import Distribution, Entropy
from orarl.workers.model.policy import ResponseGroup
from tests.helpers import tiny

MIXED_LAYERS = ["sliding_attention", "full_attention"]
LINEAR = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "initializer_range": 0.08,
}
GEMMA_4 = {
    "layer_types": MIXED_LAYERS * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 7,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.0,
    "use_bidirectional_attention": "vision",
    "initializer_range": 0.08,
}
# The budget is far below the tests' lengths, so that the indexer leaves most keys out.
INDEXER = {"indexer_budget": 8, "indexer_head_dim": 8, "indexer_n_heads": 32, "hc_lowrank": 4}
# The config changes for a tiny model of each type that shares prefixes.
SHARED = {kind: {} for kind in sorted(FAMILIES) if not FAMILIES[kind].vision} | {
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 7, "layer_types": MIXED_LAYERS},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "phi3": {"sliding_window": 9},
    "starcoder2": {"sliding_window": 3},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": LINEAR,
    "qwen4_text": LINEAR | INDEXER,
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(tiny.VOCABULARY)},
    "gemma4_unified_text": GEMMA_4,
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm3": {"layer_types": ["conv", *MIXED_LAYERS, "conv"], "num_hidden_layers": 4, "sliding_window": 6},
}
if not versions.lfm2_passes_keywords():
    del SHARED["lfm2"]
# The same for some types that take the padded path.
PER_ROW = {"gemma2": {}, "bloom": {}, "mamba": {}}


def make_groups():
    """Return eight prompts with their responses, which make a prefix tree with every kind of branch."""
    generator = np.random.default_rng(0)

    def draw_tokens(length):
        return generator.integers(0, 21, length).tolist()

    # Unrelated prompts. Some have one token, as do some responses, and each prompt's first response comes twice.
    groups = []
    for prompt_length, response_lengths in [(23, (6, 1, 11, 2)), (1, (3,)), (9, (1, 1)), (14, (4, 4))]:
        responses = [draw_tokens(length) for length in response_lengths]
        groups.append(ResponseGroup(Prompt(np.array(draw_tokens(prompt_length))), [*responses, responses[0]]))

    # Prompts that start alike or are equal, with responses that part after a while, once and then again.
    prompt_prefix = draw_tokens(70)
    trunk = draw_tokens(20)
    responses = [trunk[:9] + [3, 4, 5], trunk, trunk[:18] + [0, 1, 2, 3], trunk[:10], [7, *trunk]]
    for suffix in ([1, 2, 3], [4] * 9, [4] * 9):
        groups.append(ResponseGroup(Prompt(np.array(prompt_prefix + suffix)), responses[1:]))
    groups.append(ResponseGroup(Prompt(np.array(prompt_prefix)), responses))
    return groups


def row_by_row(model, groups, temperature=1.0):
    """Return the log-probs and the entropies from transformers' own forward on each whole row."""
    log_probs = []
    entropies = []
    for group in groups:
        for response in group.responses:
            ids = torch.tensor([[*group.prompt.ids, *response]])
            logits = model(ids, use_cache=False).logits[0, group.prompt.length - 1 : -1]
            distribution = torch.distributions.Categorical(logits=logits / temperature)
            log_probs.append(distribution.log_prob(torch.tensor(response)))
            entropies.append(distribution.entropy())
    return torch.cat(log_probs), torch.cat(entropies)


def assert_same_scores(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-5, rtol=1e-5)


def assert_same_gradients(model, expected_model, atol=2e-5, rtol=1e-4):
    actual = {name: parameter.grad for name, parameter in model.named_parameters()}
    expected = {name: parameter.grad for name, parameter in expected_model.named_parameters()}
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol)


def assert_matches_plain_model(kind, settings, *, prefilled=(), **policy_options):
    """Check a policy's log-probs, entropies and gradients against the plain model's, and return the policy.

    The prompts of the groups whose indices are in `prefilled` are computed by an earlier forward pass.
    """
    plain = tiny.make_model(kind, **settings).eval()
    policy = tiny.make_policy(copy.deepcopy(plain), **policy_options)
    groups = make_groups()
    if prefilled:
        segments = policy.encode([groups[index].prompt for index in prefilled])
        for index, segment in zip(prefilled, segments, strict=True):
            groups[index] = groups[index]._replace(prefill=segment)

    scores = policy.score(groups, Distribution(temperature=0.7), Entropy.TRAINED)
    log_probs, entropies = row_by_row(plain, groups, temperature=0.7)
    assert_same_scores(scores.log_probs, log_probs)
    assert_same_scores(scores.entropy, entropies)

    advantages = torch.linspace(-1, 1, len(log_probs))
    (advantages * scores.log_probs + 0.1 * scores.entropy).mean().backward()
    (advantages * log_probs + 0.1 * entropies).mean().backward()
    assert_same_gradients(policy.model, plain)
    return policy
