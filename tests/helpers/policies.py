"""Tiny models of every family, and transformers' own forward on whole rows, with which our fast paths are compared."""

import copy

import numpy as np
import torch

from orarl import versions
from orarl.models import FAMILIES
from orarl.types import Prompt
from orarl.workers.model.head import Distribution, Entropy
from orarl.workers.model.policy import Replies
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
PER_ROW = {"gemma2": {}, "bloom": {}, "mamba": {}}


def make_groups():
    generator = np.random.default_rng(0)
    groups = []
    for prompt, lengths in [(23, (6, 1, 11, 2)), (1, (3,)), (9, (1, 1)), (14, (4, 4))]:
        responses = [generator.integers(0, 21, length).tolist() for length in lengths]
        groups.append(Replies(Prompt(generator.integers(0, 21, prompt)), [*responses, responses[0]]))
    # Prompts that open alike or are equal, and responses that part after a while, once and then again.
    opening, stem = generator.integers(0, 21, 70).tolist(), generator.integers(0, 21, 20).tolist()
    responses = [stem[:9] + [3, 4, 5], stem, stem[:18] + [0, 1, 2, 3], stem[:10], [7, *stem]]
    for tail in ([1, 2, 3], [4] * 9, [4] * 9, []):
        groups.append(Replies(Prompt(np.array(opening + tail)), responses[len(tail) % 2 :]))
    return groups


def row_by_row(model, groups, temperature=1.0):
    """Log-probs and entropies with no trick at all."""
    log_probs, entropies = [], []
    for group in groups:
        for response in group.responses:
            ids = torch.tensor([[*group.prompt.ids, *response]])
            logits = model(ids, use_cache=False).logits[0, len(group.prompt.ids) - 1 : -1] / temperature
            distribution = torch.distributions.Categorical(logits=logits)
            log_probs.append(distribution.log_prob(torch.tensor(response)))
            entropies.append(distribution.entropy())
    return torch.cat(log_probs), torch.cat(entropies)


def assert_matches_plain_model(kind, settings, *, kept=(), **options):
    plain, groups = tiny.make_model(kind, **settings).eval(), make_groups()
    policy = tiny.make_policy(copy.deepcopy(plain), **options)
    if kept:
        for index, segment in zip(kept, policy.encode([groups[index].prompt for index in kept]), strict=True):
            groups[index] = groups[index]._replace(prefill=segment)
    scores = policy.score(groups, Distribution(temperature=0.7), Entropy.TRAINED)
    log_probs, entropies = row_by_row(plain, groups, 0.7)
    torch.testing.assert_close((scores.log_probs, scores.entropy), (log_probs, entropies), atol=3e-5, rtol=1e-5)

    weights = torch.linspace(-1, 1, len(log_probs))
    (weights * scores.log_probs + 0.1 * scores.entropy).mean().backward()
    (weights * log_probs + 0.1 * entropies).mean().backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (policy.model, plain)]
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
    return policy
