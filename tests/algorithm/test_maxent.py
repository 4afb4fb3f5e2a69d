"""MaxEnt's weights, as factors on advantages and as the targets of the listwise loss."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

from orarl.algorithm import apply_maxent_weights
from orarl.algorithm.maxent import compute_listwise_targets, maxent_weights, target_mass, weight_entropy
from tests.helpers.tiny import advantage_batch, advantages, reward_batch

Q = tensor([0.7, 0.2, 0.1])
REF_LOG_PROBS = tensor([-20.0, -6, -30])
TOKENS = tensor([10, 6, 10])


def test_the_weights_match_the_worked_example():
    weights = maxent_weights(Q, REF_LOG_PROBS, TOKENS, tau=0.5, beta=0.2)
    assert weights.tolist() == pytest.approx([0.8807, 0.1073, 0.0120], abs=1e-4)
    assert weight_entropy(weights).item() == pytest.approx(0.4046, abs=1e-4)


def test_token_reweighting_matches_the_worked_example_for_an_unnormalised_q():
    weights = maxent_weights(Q * 5, REF_LOG_PROBS, TOKENS, tau=0.5, beta=0.2, token_reweight=True)
    assert weights.tolist() == pytest.approx([0.9202, 0.0672, 0.0126], abs=1e-4)


def test_length_normalisation_divides_the_reference_log_probs_by_the_tokens():
    normalised = maxent_weights(Q, REF_LOG_PROBS, TOKENS, tau=0.5, beta=0.2)
    divided_before = maxent_weights(Q, REF_LOG_PROBS / TOKENS, tau=0.5, beta=0.2, length_normalize_ref=False)
    torch.testing.assert_close(normalised, divided_before)


def test_a_block_of_groups_equals_each_group_alone_and_has_no_gradient():
    utilities = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    q = target_mass(utilities)
    together = maxent_weights(q, REF_LOG_PROBS.expand(5, 3), TOKENS.expand(5, 3), beta=0.3)
    one_by_one = [maxent_weights(group_q, REF_LOG_PROBS, TOKENS, beta=0.3) for group_q in q]
    torch.testing.assert_close(together, torch.stack(one_by_one))
    assert not together.requires_grad


def test_an_empty_group_has_no_weights():
    assert maxent_weights(target_mass(torch.zeros(0))).shape == (0,)


@pytest.mark.parametrize(
    ("before", "tau", "after"),
    [
        ([0.3, -0.4, -0.6], 1, [0.5252, -0.3477, -0.4271]),
        ([0.3, -0.4, -0.6], 0.5, [0.7834, -0.2576, -0.2590]),
        ([1, -1, -1], 1, [2.361, -0.3195, -0.3195]),
    ],
)
def test_the_reweighted_advantages_match_worked_examples(before, tau, after):
    data, _ = apply_maxent_weights(advantage_batch(before, oracle=0.7), tau=tau)
    assert advantages(data) == pytest.approx([*after, 0.7], abs=1e-4)


def test_only_active_groups_are_reweighted_and_counted_in_the_metrics():
    data, metrics = apply_maxent_weights(advantage_batch([0.3, -0.4, -0.6], [-0.2] * 3, [0.5], oracle=0.6))
    assert data.batch["maxent_factor"][3:].eq(1).all()
    weights = np.array([0.5254, 0.2609, 0.2136])
    entropy = 0.9270 * math.log(3)
    expected = {
        "maxent/tau": 1,
        "maxent/beta": 0,
        "maxent/weight_entropy": entropy,
        "maxent/weight_entropy_min": entropy,
        "maxent/weight_entropy_max": entropy,
        "maxent/weight_entropy_norm": 0.9270,
        "maxent/effective_rows": math.exp(entropy),
        "maxent/weight_std": weights.std(),
        "maxent/active_group_frac": 1 / 3,
        "maxent/factor_min": 1.1106 * 3 * weights[2],
        "maxent/factor_max": 1.1106 * 3 * weights[0],
    }
    assert metrics == pytest.approx(expected, abs=5e-4)


def test_without_an_active_group_every_metric_but_tau_is_zero():
    _, metrics = apply_maxent_weights(advantage_batch([-0.2] * 3, oracle=0.6))
    assert [name for name, value in metrics.items() if value != 0] == ["maxent/tau"]


def test_an_infinite_tau_changes_nothing_whatever_else_is_set():
    data = advantage_batch([0.3, -0.4, -0.6], oracle=0.7)
    result, metrics = apply_maxent_weights(data, tau=math.inf, beta=5, token_reweight=True)
    assert torch.equal(result.batch["advantages"], data.batch["advantages"])
    assert metrics == {}


def test_signs_oracles_and_each_groups_total_size_are_kept_in_scattered_groups():
    generator = np.random.default_rng(0)
    groups = [generator.normal(size=2 + index % 5).round(1).tolist() for index in range(50)]
    data = advantage_batch(*groups, oracle=0.5)
    data = data[generator.permutation(len(data))]
    data.batch["ref_log_probs"] = -torch.from_numpy(generator.random((len(data), 5))).float()

    result, _ = apply_maxent_weights(data, tau=0.5, beta=1)
    before = np.array(advantages(data))
    after = np.array(advantages(result))
    assert (np.sign(before) == np.sign(after)).all()
    assert (after[data.non_tensor_batch["is_oracle_row"]] == 0.5).all()
    for uid in set(data.non_tensor_batch["uid"]):
        rows = data.non_tensor_batch["uid"] == uid
        assert np.abs(after[rows]).sum() == pytest.approx(np.abs(before[rows]).sum(), rel=1e-5)


def test_the_reference_counts_by_beta_and_a_row_without_loss_tokens_gets_no_weight():
    data = advantage_batch([0.3, -0.4, -0.6, 9], ref_log_probs=tensor([[-2.0], [-1], [-3], [0]]).repeat(1, 5))
    data.batch["response_mask"][3] = 0
    expected = (tensor([0.3, -0.4, -0.6]) + 0.2 * tensor([-2, -1, -3])).div(0.5).softmax(0)
    result, _ = apply_maxent_weights(data, tau=0.5, beta=0.2)
    assert result.batch["maxent_weight"].tolist() == pytest.approx([*expected.tolist(), 0], abs=1e-5)


def test_listwise_targets_come_from_the_rewards():
    result, _ = compute_listwise_targets(reward_batch([1, 0], [0.5, 0.5]))
    assert result.batch["maxent_weight"].tolist() == pytest.approx([0.7311, 0.2689, 0.5, 0.5], abs=1e-4)


def test_listwise_targets_can_skip_flat_groups():
    result, _ = compute_listwise_targets(reward_batch([1, 0], [0.5, 0.5]), skip_zero_variance_groups=True)
    assert len(result) == 2


@pytest.mark.parametrize(("key", "value"), [("tau", 0), ("q_temperature", 0), ("beta", -1), ("q_epsilon", 0.5)])
def test_a_bad_setting_is_named_with_its_value(key, value):
    with pytest.raises(ValueError, match=f"{key}={value}"):
        apply_maxent_weights(advantage_batch([0.1, 0.2]), **{key: value})


def test_a_positive_beta_needs_reference_log_probs():
    with pytest.raises(ValueError, match="beta=1"):
        apply_maxent_weights(advantage_batch([0.1, 0.2]), beta=1)


@pytest.mark.parametrize("q", [[-1.0, 2], [0.0, 0], [math.nan, 1]])
def test_a_q_that_cannot_be_normalised_is_refused(q):
    with pytest.raises(ValueError, match=r"\bq\b"):
        maxent_weights(tensor(q))


def test_reference_log_probs_of_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"ref_log_probs.*\(2,\).*\(3,\)"):
        maxent_weights(Q, REF_LOG_PROBS[:2], TOKENS)
