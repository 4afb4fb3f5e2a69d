import math

import numpy as np
import pytest
import torch
from torch import tensor

from orarl.algorithm import apply_maxent_weights
from orarl.algorithm.maxent import compute_listwise_targets, maxent_weights, target_mass, weight_entropy
from tests.helpers.tiny import advantage_batch, advantages, reward_batch

Q, REFERENCE, TOKENS = tensor([0.7, 0.2, 0.1]), tensor([-20.0, -6, -30]), tensor([10, 6, 10])


def test_worked_weights():
    weights = maxent_weights(Q, REFERENCE, TOKENS, tau=0.5, beta=0.2)
    assert weights.tolist() == pytest.approx([0.8807, 0.1073, 0.0120], abs=1e-4)
    assert weight_entropy(weights).item() == pytest.approx(0.4046, abs=1e-4)
    reweighted = maxent_weights(Q * 5, REFERENCE, TOKENS, tau=0.5, beta=0.2, token_reweight=True)
    assert reweighted.tolist() == pytest.approx([0.9202, 0.0672, 0.0126], abs=1e-4)
    summed = maxent_weights(Q, REFERENCE / TOKENS, tau=0.5, beta=0.2, length_normalize_ref=False)
    torch.testing.assert_close(summed, weights)


def test_one_group_and_batched_forms_agree_and_carry_no_gradient():
    q = target_mass(torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True))
    batched = maxent_weights(q, REFERENCE.expand(5, 3), TOKENS.expand(5, 3), beta=0.3)
    torch.testing.assert_close(batched, torch.stack([maxent_weights(row, REFERENCE, TOKENS, beta=0.3) for row in q]))
    assert not batched.requires_grad
    assert maxent_weights(target_mass(torch.zeros(0))).shape == (0,)


@pytest.mark.parametrize(
    ("values", "tau", "expected"),
    [
        ([0.3, -0.4, -0.6], 1, [0.5252, -0.3477, -0.4271]),
        ([0.3, -0.4, -0.6], 0.5, [0.7834, -0.2576, -0.2590]),
        ([1, -1, -1], 1, [2.361, -0.3195, -0.3195]),
    ],
)
def test_worked_stage(values, tau, expected):
    data, _ = apply_maxent_weights(advantage_batch(values, oracle=0.7), tau=tau)
    assert advantages(data) == pytest.approx([*expected, 0.7], abs=1e-4)


def test_metrics_cover_active_groups_only():
    data, metrics = apply_maxent_weights(advantage_batch([0.3, -0.4, -0.6], [-0.2] * 3, [0.5], oracle=0.6))
    assert data.batch["maxent_factor"][3:].eq(1).all()
    weights, entropy = np.array([0.5254, 0.2609, 0.2136]), 0.9270 * math.log(3)
    expected = {"tau": 1, "beta": 0, "weight_entropy_norm": 0.9270, "effective_rows": math.exp(entropy)}
    expected |= {f"weight_entropy{suffix}": entropy for suffix in ("", "_min", "_max")}
    expected |= {"weight_std": weights.std(), "active_group_frac": 1 / 3}
    expected |= {"factor_min": 1.1106 * 3 * weights[2], "factor_max": 1.1106 * 3 * weights[0]}
    assert metrics == pytest.approx({f"maxent/{name}": value for name, value in expected.items()}, abs=5e-4)
    _, metrics = apply_maxent_weights(advantage_batch([-0.2] * 3, oracle=0.6))
    assert not any(value for name, value in metrics.items() if name != "maxent/tau")


def test_infinite_tau_is_the_identity_whatever_else_is_set():
    data = advantage_batch([0.3, -0.4, -0.6], oracle=0.7)
    result, metrics = apply_maxent_weights(data, tau=math.inf, beta=5, token_reweight=True)
    assert torch.equal(result.batch["advantages"], data.batch["advantages"]) and metrics == {}


def test_signs_zeros_total_size_and_oracles_are_kept_in_scattered_groups():
    generator = np.random.default_rng(0)
    data = advantage_batch(*(generator.normal(size=2 + n % 5).round(1).tolist() for n in range(50)), oracle=0.5)
    data = data[generator.permutation(len(data))]
    data.batch["ref_log_probs"] = -torch.from_numpy(generator.random((len(data), 5))).float()
    before, after = np.array(advantages(data)), np.array(advantages(apply_maxent_weights(data, tau=0.5, beta=1)[0]))
    assert (np.sign(before) == np.sign(after)).all() and (after[data.non_tensor_batch["is_oracle_row"]] == 0.5).all()
    for uid in set(data.non_tensor_batch["uid"]):
        rows = data.non_tensor_batch["uid"] == uid
        assert np.abs(after[rows]).sum() == pytest.approx(np.abs(before[rows]).sum(), rel=1e-5)


def test_the_reference_term_and_rows_without_loss_tokens():
    data = advantage_batch([0.3, -0.4, -0.6, 9], ref_log_probs=tensor([[-2.0], [-1], [-3], [0]]).repeat(1, 5))
    data.batch["response_mask"][3] = 0
    expected = (tensor([0.3, -0.4, -0.6]) + 0.2 * tensor([-2, -1, -3])).div(0.5).softmax(0)
    result, _ = apply_maxent_weights(data, tau=0.5, beta=0.2)
    assert result.batch["maxent_weight"].tolist() == pytest.approx([*expected.tolist(), 0], abs=1e-5)


def test_listwise_targets_come_from_rewards_and_can_skip_flat_groups():
    data = reward_batch([1, 0], [0.5, 0.5])
    weights = compute_listwise_targets(data)[0].batch["maxent_weight"]
    assert weights.tolist() == pytest.approx([0.7311, 0.2689, 0.5, 0.5], abs=1e-4)
    assert len(compute_listwise_targets(data, skip_zero_variance_groups=True)[0]) == 2


@pytest.mark.parametrize("setting", [{"tau": 0}, {"q_temperature": 0}, {"beta": -1}, {"beta": 1}, {"q_epsilon": 0.5}])
def test_bad_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        apply_maxent_weights(advantage_batch([0.1, 0.2]), **setting)


@pytest.mark.parametrize(
    "arguments", [(tensor([-1.0, 2]),), (tensor([0.0, 0]),), (tensor([math.nan, 1]),), (Q, REFERENCE[:2], TOKENS)]
)
def test_bad_inputs(arguments):
    with pytest.raises(ValueError, match="q "):
        maxent_weights(*arguments)
