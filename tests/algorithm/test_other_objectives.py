import math

import pytest
import torch
from torch import tensor

from orarl.algorithm.diversity import diversity_metrics
from orarl.algorithm.reweighting import apply_seed_weights, apply_xdr_weights
from orarl.algorithm.shaping import apply_entropy_reward, apply_kl_penalty
from tests.helpers.tiny import advantage_batch, advantages, reward_batch


def test_xdr():
    data = advantage_batch([0.5, 0.25, -0.75])  # of 1, 2 and 3 tokens
    factors = 3 * tensor([0.5, 0.5, -2.25]).div(10 * 0.05).softmax(0)
    result, _ = apply_xdr_weights(data, max_new_tokens=10)
    assert advantages(result) == pytest.approx((factors * tensor([0.5, 0.25, -0.75])).tolist())
    assert advantages(apply_xdr_weights(data, max_new_tokens=10, tau=0)[0]) == [0.75, 0.375, 0]
    assert advantages(apply_xdr_weights(data, max_new_tokens=10, tau=math.inf)[0]) == advantages(data)


@pytest.mark.parametrize(
    ("answers", "entropy"), [("aaa", 0), ("aab", 0.5623), ([None] * 3, 1.0397), (["a", None, "a"], 0.5623)]
)
def test_seed(answers, entropy):
    log_probs = tensor([[0.5], [0.25], [0.25]]).log().repeat(1, 5)
    result, _ = apply_seed_weights(advantage_batch([1, 1, -2], rollout_log_probs=log_probs), answers=answers, alpha=0.5)
    factor = 1 / (1 + 0.5 * entropy / math.log(3))
    assert advantages(result) == pytest.approx([factor, factor, -2 * factor], abs=1e-4)


@pytest.mark.parametrize(("rewards", "expected"), [([1, 0], [0.95, 0.05, 1]), ([0, 0], [-0.1, 0.1, 1])])
def test_entropy_reward_spares_the_oracle(rewards, expected):
    data = reward_batch(rewards, oracle=1, entropy=tensor([[1.0], [3], [9]]).repeat(1, 5))
    assert apply_entropy_reward(data, coef=0.1)[0].batch["token_level_rewards"].sum(1).tolist() == pytest.approx(
        expected
    )


def test_kl_penalty_counts_loss_tokens():
    data = reward_batch([1, 0], old_log_probs=torch.zeros(2, 5), ref_log_probs=-torch.ones(2, 5))
    assert apply_kl_penalty(data, coef=0.1)[0].batch["token_level_rewards"].sum(1).tolist() == pytest.approx(
        [0.9, -0.2]
    )


def test_diversity():
    metrics = diversity_metrics([[[1, 2], [1, 2], [1, 3]], ["a"]])
    expected = {"distinct_1": (0.5, 1), "distinct_2": (0.6, 0), "jaccard": (4 / 9, 0)}
    for name, (first, second) in expected.items():
        assert metrics[f"diversity/{name}"] == pytest.approx((first + second) / 2)
        assert metrics[f"diversity/{name}_micro"] == pytest.approx((3 * first + second) / 4)
    assert not any(diversity_metrics([]).values())
