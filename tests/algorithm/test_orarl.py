"""OraRL's advantages and correction."""

import math
import random
from statistics import mean, stdev

import numpy as np
import pytest
import torch

from orarl.algorithm import (
    apply_maxent_weights,
    compute_orarl_advantages,
    correct_orarl_advantages,
    select_orarl_rollouts,
)
from tests.helpers.tiny import advantages, reward_batch

SELECT = {"n_rollouts": 8, "prune_ratio": 0.5, "world_size": 1, "positive_quota": 1, "negative_quota": 2}
# rewards, gain, advantages, kept rows, lambda, final
WORKED = [
    ([1] + [0] * 7, 1.056782, [0.918474] + [-0.131211] * 7 + [1], [0, 1, 2, 8], 0.635823,
     [0.320748, -0.346666, -0.346666, 0.372584]),
    ([0] * 8, 4, [0] * 8 + [0.05], [0, 1, 2, 8], 1, [-0.0125] * 3 + [0.0375]),
    ([0.1, 0.5, 0.3, 0, 0.7, 0.2, 0.45, 0.05], 1.076745,
     [-0.195174, 0.221134, 0.005785, -0.295174, 0.436483, -0.095174, 0.167297, -0.245174, 0.523779], [3, 4, 7, 8],
     0.637592, [-0.255134, 0.211365, -0.223255, 0.267024]),
    ([1] * 7 + [0], 1, [0.125] * 7 + [-0.875, 0.03125], [0, 1, 7, 8], 0.785137,
     [0.214686, 0.214686, -0.570451, 0.141079]),
    ([1] + [0.9] * 7, 1.056775, [0.091847] + [-0.013121] * 7 + [0.015312], [0, 1, 2, 8], 0.810074,
     [0.056688, -0.028344, -0.028344, 0]),
]  # fmt: skip


def pipeline(data):
    return correct_orarl_advantages(select_orarl_rollouts(compute_orarl_advantages(data)[0], **SELECT)[0])


@pytest.mark.parametrize(("rewards", "gain", "before", "kept", "scale", "final"), WORKED)
def test_worked_examples(rewards, gain, before, kept, scale, final):
    data, metrics = compute_orarl_advantages(reward_batch(rewards, oracle=1))
    assert advantages(data) == pytest.approx(before, abs=1e-5)
    assert metrics["orarl/directional_gain_mean"] == pytest.approx(gain, abs=1e-5)
    assert metrics["orarl/detached_a_oracle_mean"] == pytest.approx(before[-1], abs=1e-5)
    data, metrics = pipeline(reward_batch(rewards, oracle=1))
    assert data.non_tensor_batch["row"].tolist() == kept
    assert advantages(data) == pytest.approx(final, abs=1e-5)
    assert metrics["orarl/post_selection_rms_scale"] == pytest.approx(scale, abs=1e-5)
    assert metrics["orarl/post_selection_oracle_sign_projection"] == (final[-1] == 0)
    assert metrics["orarl/post_selection_sigma_op_fallback"] == (len(set(rewards)) == 1)
    assert not data.batch["advantages"][data.batch["response_mask"] == 0].any()


def slow_advantages(rewards, oracle):
    mu = mean(rewards)
    gain = min(max((stdev([*rewards, oracle]) / (stdev(rewards) + 1e-6)) ** 0.25, 1), 4)
    scaled = [(r - mu) * (gain if r > mu else 1) for r in rewards]
    policy = [u - mean(scaled) for u in scaled]
    gate = min(max((oracle - mu) / (oracle + 1e-6), 0), 1) ** 2
    return [*policy, min(2 * gate, min(max(1.2 * max(0, *policy), 0.05), 1))]


def test_ragged_scattered_groups_equal_the_formula_group_by_group():
    generator = random.Random(0)
    groups = [[generator.random() for _ in range(generator.randint(2, 9))] for _ in range(40)]
    data = reward_batch(*groups, oracle=0.8)
    result, _ = compute_orarl_advantages(data[np.random.default_rng(0).permutation(len(data))])
    result = result[result.non_tensor_batch["row"].argsort()]
    for number, rewards in enumerate(groups):
        group = result[result.non_tensor_batch["uid"] == f"g{number}"]
        assert advantages(group) == pytest.approx(slow_advantages(rewards, 0.8), abs=1e-5)


def test_corrected_groups_sum_to_zero_and_never_push_the_oracle_down():
    data, _ = pipeline(reward_batch(*np.random.default_rng(1).random((200, 8)).round(1).tolist(), oracle=0.9))
    values = torch.tensor(advantages(data))
    assert (values[-200:] >= 0).all()
    assert (values[:-200].view(200, 3).sum(1) + values[-200:]).abs().max() < 1e-6


def test_flat_groups_and_weak_oracles():
    assert advantages(pipeline(reward_batch([0.2] * 8, oracle=0.2))[0]) == [0, 0, 0, 0]
    assert advantages(compute_orarl_advantages(reward_batch([0.2] * 8, oracle=1))[0])[:8] == [0] * 8
    assert advantages(compute_orarl_advantages(reward_batch([0.5, 0.9], oracle=0.6))[0])[-1] == 0


def test_sign_flip_rate_counts_rows_that_the_oracle_would_turn_negative():
    _, metrics = compute_orarl_advantages(reward_batch([0.1, 0, 0, 0], oracle=1))
    assert metrics["orarl/sign_flip_rate"] == 0.25


def test_gate_and_recorded_std_use_raw_rewards_under_a_penalty():
    raw = reward_batch([0.9] * 4, oracle=1).batch["token_level_rewards"]
    data, metrics = compute_orarl_advantages(reward_batch([0.5, 0.1, 0.1, 0.1], oracle=0.2, token_level_scores=raw))
    assert metrics["orarl/detached_w_mean"] == pytest.approx(0.01, abs=1e-6)
    assert advantages(data)[:4] == pytest.approx([0.3, -0.1, -0.1, -0.1])
    assert not data.batch["orarl_policy_std"].any()


def test_ablations():
    data = reward_batch([0.1, 0, 0, 0], oracle=1)
    assert advantages(compute_orarl_advantages(data, directional_gain=False)[0])[:2] == pytest.approx([0.075, -0.025])
    inside, _ = compute_orarl_advantages(data, directional_gain=False, detached_oracle=False)
    assert advantages(inside) == pytest.approx([-0.12, -0.22, -0.22, -0.22, 0.78])


def test_stages_leave_their_input_alone_and_take_verl_batches():
    data = reward_batch(WORKED[2][0], oracle=1)
    data.batch["attention_mask"] = torch.cat([torch.ones(9, 10, dtype=torch.long), data.batch["attention_mask"]], 1)
    select = lambda data: select_orarl_rollouts(data, **SELECT)  # noqa: E731
    for stage in (compute_orarl_advantages, select, correct_orarl_advantages, apply_maxent_weights):
        tensors, names, meta = data.batch.clone(), set(data.non_tensor_batch), dict(data.meta_info)
        result, _ = stage(data)
        assert (data.batch == tensors).all() and set(data.non_tensor_batch) == names and data.meta_info == meta
        assert result.meta_info is not data.meta_info and result.meta_info["note"] == "kept"
        data = result
    assert data.meta_info["global_token_num"] == [14, 15, 13, 14]


@pytest.mark.parametrize(
    "setting",
    [
        {"directional_gain_gamma": 0},
        {"oracle_reward_gate_beta": math.inf},
        {"detached_oracle_advantage_scale": -1},
        {"detached_oracle_match_best_ratio": math.nan},
        {"detached_oracle_match_best_min": 2},
    ],
)
def test_bad_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        compute_orarl_advantages(reward_batch([0, 1], oracle=1), **setting)


def test_bad_batches():
    with pytest.raises(ValueError, match="non-finite reward"):
        compute_orarl_advantages(reward_batch([0, math.nan], oracle=1))
    data, _ = compute_orarl_advantages(reward_batch([0, 1], oracle=1))
    with pytest.raises(ValueError, match="min_scale"):
        correct_orarl_advantages(data, post_selection_rms_min_scale=1.5)
    for stage in (compute_orarl_advantages, correct_orarl_advantages):
        with pytest.raises(ValueError, match="'g0' has 0 oracle rows"):
            stage(data[:2])
    data.batch["advantages"][0, 0] = math.inf
    with pytest.raises(ValueError, match="non-finite advantage"):
        correct_orarl_advantages(data)
