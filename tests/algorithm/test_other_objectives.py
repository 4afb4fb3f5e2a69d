"""xDr, SEED, reward shaping and the diversity metrics, on worked examples."""

import math

import pytest
import torch
from torch import tensor

from orarl.algorithm.diversity import diversity_metrics
from orarl.algorithm.reweighting import apply_seed_weights, apply_xdr_weights
from orarl.algorithm.shaping import apply_entropy_reward, apply_kl_penalty
from tests.helpers.tiny import advantage_batch, advantages, reward_batch

XDR_ADVANTAGES = [0.5, 0.25, -0.75]  # of rows with 1, 2 and 3 tokens


def row_rewards(data):
    return data.batch["token_level_rewards"].sum(1).tolist()


def test_xdr_weights_rows_by_advantage_times_length():
    utilities = tensor(XDR_ADVANTAGES) * tensor([1, 2, 3]) / 10
    factors = 3 * (utilities / 0.05).softmax(0)
    result, _ = apply_xdr_weights(advantage_batch(XDR_ADVANTAGES), max_new_tokens=10)
    assert advantages(result) == pytest.approx((factors * tensor(XDR_ADVANTAGES)).tolist())


@pytest.mark.parametrize(("tau", "expected"), [(0, [0.75, 0.375, 0]), (math.inf, XDR_ADVANTAGES)])
def test_xdr_keeps_only_the_best_rows_at_tau_zero_and_is_off_at_infinity(tau, expected):
    result, _ = apply_xdr_weights(advantage_batch(XDR_ADVANTAGES), max_new_tokens=10, tau=tau)
    assert advantages(result) == expected


@pytest.mark.parametrize(
    ("answers", "entropy"), [("aaa", 0), ("aab", 0.5623), ([None] * 3, 1.0397), (["a", None, "a"], 0.5623)]
)
def test_seed_shrinks_a_group_by_the_entropy_of_its_clusters(answers, entropy):
    log_probs = tensor([[0.5], [0.25], [0.25]]).log().repeat(1, 5)
    data = advantage_batch([1, 1, -2], rollout_log_probs=log_probs)
    result, _ = apply_seed_weights(data, answers=answers, alpha=0.5)
    factor = 1 / (1 + 0.5 * entropy / math.log(3))
    assert advantages(result) == pytest.approx([factor, factor, -2 * factor], abs=1e-4)


@pytest.mark.parametrize(("rewards", "expected"), [([1, 0], [0.95, 0.05, 1]), ([0, 0], [-0.1, 0.1, 1])])
def test_the_entropy_reward_spares_the_oracle(rewards, expected):
    data = reward_batch(rewards, oracle=1, entropy=tensor([[1.0], [3], [9]]).repeat(1, 5))
    result, _ = apply_entropy_reward(data, coef=0.1)
    assert row_rewards(result) == pytest.approx(expected)


def test_the_kl_penalty_counts_only_loss_tokens():
    data = reward_batch([1, 0], old_log_probs=torch.zeros(2, 5), ref_log_probs=-torch.ones(2, 5))
    result, _ = apply_kl_penalty(data, coef=0.1)
    assert row_rewards(result) == pytest.approx([0.9, -0.2])


@pytest.mark.parametrize(
    ("name", "of_first_group", "of_second_group"),
    [("distinct_1", 0.5, 1), ("distinct_2", 0.6, 0), ("jaccard", 4 / 9, 0)],
)
def test_diversity_is_averaged_over_groups_and_over_rows(name, of_first_group, of_second_group):
    metrics = diversity_metrics([[[1, 2], [1, 2], [1, 3]], ["a"]])
    assert metrics[f"diversity/{name}"] == pytest.approx((of_first_group + of_second_group) / 2)
    assert metrics[f"diversity/{name}_micro"] == pytest.approx((3 * of_first_group + of_second_group) / 4)


def test_no_groups_have_no_diversity():
    assert set(diversity_metrics([]).values()) == {0}
