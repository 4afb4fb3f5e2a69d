"""OraRL's advantages and correction."""

import math
import random
from functools import partial
from statistics import mean, stdev
from typing import NamedTuple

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

select = partial(select_orarl_rollouts, n_rollouts=8, prune_ratio=0.5, world_size=1, positive_quota=1, negative_quota=2)


class WorkedExample(NamedTuple):
    """One group whose oracle has the reward 1. In the lists of advantages, the oracle's is the last."""

    rewards: list
    gain: float
    advantages: list
    kept_rows: list
    rms_scale: float
    corrected: list


WORKED_EXAMPLES = {
    "one_right": WorkedExample(
        rewards=[1] + [0] * 7,
        gain=1.056782,
        advantages=[0.918474] + [-0.131211] * 7 + [1],
        kept_rows=[0, 1, 2, 8],
        rms_scale=0.635823,
        corrected=[0.320748, -0.346666, -0.346666, 0.372584],
    ),
    "all_wrong": WorkedExample(
        rewards=[0] * 8,
        gain=4,
        advantages=[0] * 8 + [0.05],
        kept_rows=[0, 1, 2, 8],
        rms_scale=1,
        corrected=[-0.0125] * 3 + [0.0375],
    ),
    "graded": WorkedExample(
        rewards=[0.1, 0.5, 0.3, 0, 0.7, 0.2, 0.45, 0.05],
        gain=1.076745,
        advantages=[-0.195174, 0.221134, 0.005785, -0.295174, 0.436483, -0.095174, 0.167297, -0.245174, 0.523779],
        kept_rows=[3, 4, 7, 8],
        rms_scale=0.637592,
        corrected=[-0.255134, 0.211365, -0.223255, 0.267024],
    ),
    "one_wrong": WorkedExample(
        rewards=[1] * 7 + [0],
        gain=1,
        advantages=[0.125] * 7 + [-0.875, 0.03125],
        kept_rows=[0, 1, 7, 8],
        rms_scale=0.785137,
        corrected=[0.214686, 0.214686, -0.570451, 0.141079],
    ),
    "all_nearly_right": WorkedExample(
        rewards=[1] + [0.9] * 7,
        gain=1.056775,
        advantages=[0.091847] + [-0.013121] * 7 + [0.015312],
        kept_rows=[0, 1, 2, 8],
        rms_scale=0.810074,
        corrected=[0.056688, -0.028344, -0.028344, 0],
    ),
}
each_worked_example = pytest.mark.parametrize("example", WORKED_EXAMPLES.values(), ids=WORKED_EXAMPLES)


def estimate_select_and_correct(data):
    data, _ = compute_orarl_advantages(data)
    data, _ = select(data)
    return correct_orarl_advantages(data)


def advantages_by_the_formula(rewards, oracle_reward):
    baseline = mean(rewards)
    gain = np.clip((stdev([*rewards, oracle_reward]) / (stdev(rewards) + 1e-6)) ** 0.25, 1, 4)
    amplified = [(reward - baseline) * (gain if reward > baseline else 1) for reward in rewards]
    policy = [value - mean(amplified) for value in amplified]
    gate = np.clip((oracle_reward - baseline) / (oracle_reward + 1e-6), 0, 1) ** 2
    cap = np.clip(1.2 * max(policy), 0.05, 1)
    return [*policy, min(2 * gate, cap)]


@each_worked_example
def test_the_advantages_match_worked_examples(example):
    data, metrics = compute_orarl_advantages(reward_batch(example.rewards, oracle=1))
    assert advantages(data) == pytest.approx(example.advantages, abs=1e-5)
    assert metrics["orarl/directional_gain_mean"] == pytest.approx(example.gain, abs=1e-5)
    assert metrics["orarl/detached_a_oracle_mean"] == pytest.approx(example.advantages[-1], abs=1e-5)


@each_worked_example
def test_selection_and_correction_match_worked_examples(example):
    data, metrics = estimate_select_and_correct(reward_batch(example.rewards, oracle=1))
    assert data.non_tensor_batch["row"].tolist() == example.kept_rows
    assert advantages(data) == pytest.approx(example.corrected, abs=1e-5)
    assert not data.batch["advantages"][data.batch["response_mask"] == 0].any()
    assert metrics["orarl/post_selection_rms_scale"] == pytest.approx(example.rms_scale, abs=1e-5)
    assert metrics["orarl/post_selection_oracle_sign_projection"] == (example.corrected[-1] == 0)
    assert metrics["orarl/post_selection_sigma_op_fallback"] == (len(set(example.rewards)) == 1)


def test_ragged_scattered_groups_equal_the_formula_group_by_group():
    generator = random.Random(0)
    groups = []
    for _ in range(40):
        groups.append([generator.random() for _ in range(generator.randint(2, 9))])
    data = reward_batch(*groups, oracle=0.8)

    result, _ = compute_orarl_advantages(data[np.random.default_rng(0).permutation(len(data))])
    result = result[result.non_tensor_batch["row"].argsort()]
    for index, rewards in enumerate(groups):
        group = result[result.non_tensor_batch["uid"] == f"g{index}"]
        assert advantages(group) == pytest.approx(advantages_by_the_formula(rewards, 0.8), abs=1e-5)


def test_corrected_groups_sum_to_zero_and_never_push_the_oracle_down():
    n_groups = 200
    groups = np.random.default_rng(1).random((n_groups, 8)).round(1).tolist()
    data, _ = estimate_select_and_correct(reward_batch(*groups, oracle=0.9))
    values = torch.tensor(advantages(data))
    oracle_advantages = values[-n_groups:]
    policy_sums = values[:-n_groups].view(n_groups, 3).sum(1)
    assert (oracle_advantages >= 0).all()
    assert (policy_sums + oracle_advantages).abs().max() < 1e-6


def test_a_group_as_good_as_its_oracle_gets_nothing():
    data, _ = estimate_select_and_correct(reward_batch([0.2] * 8, oracle=0.2))
    assert advantages(data) == [0, 0, 0, 0]


def test_flat_samples_get_exactly_zero_beside_a_better_oracle():
    data, _ = compute_orarl_advantages(reward_batch([0.2] * 8, oracle=1))
    assert advantages(data)[:8] == [0] * 8


def test_an_oracle_below_the_mean_gets_zero():
    data, _ = compute_orarl_advantages(reward_batch([0.5, 0.9], oracle=0.6))
    assert advantages(data)[-1] == 0


def test_the_sign_flip_rate_counts_rows_that_the_oracle_would_turn_negative():
    _, metrics = compute_orarl_advantages(reward_batch([0.1, 0, 0, 0], oracle=1))
    assert metrics["orarl/sign_flip_rate"] == 0.25


def test_the_gate_and_the_recorded_std_use_raw_rewards_under_a_penalty():
    raw_rewards = reward_batch([0.9] * 4, oracle=1).batch["token_level_rewards"]
    penalised = reward_batch([0.5, 0.1, 0.1, 0.1], oracle=0.2, token_level_scores=raw_rewards)
    data, metrics = compute_orarl_advantages(penalised)
    assert metrics["orarl/detached_w_mean"] == pytest.approx(0.01, abs=1e-6)
    assert advantages(data)[:4] == pytest.approx([0.3, -0.1, -0.1, -0.1])
    assert not data.batch["orarl_policy_std"].any()


def test_without_the_gain_the_samples_are_only_centred():
    data, _ = compute_orarl_advantages(reward_batch([0.1, 0, 0, 0], oracle=1), directional_gain=False)
    assert advantages(data)[:2] == pytest.approx([0.075, -0.025])


def test_an_oracle_that_is_not_detached_is_part_of_the_baseline():
    data = reward_batch([0.1, 0, 0, 0], oracle=1)
    result, _ = compute_orarl_advantages(data, directional_gain=False, detached_oracle=False)
    assert advantages(result) == pytest.approx([-0.12, -0.22, -0.22, -0.22, 0.78])


def test_the_stages_take_verl_batches_and_leave_their_input_alone():
    data = reward_batch(WORKED_EXAMPLES["graded"].rewards, oracle=1)
    prompt_mask = torch.ones(9, 10, dtype=torch.long)  # verl's attention mask covers the prompt too
    data.batch["attention_mask"] = torch.cat([prompt_mask, data.batch["attention_mask"]], dim=1)
    for stage in (compute_orarl_advantages, select, correct_orarl_advantages, apply_maxent_weights):
        tensors_before = data.batch.clone()
        columns_before = set(data.non_tensor_batch)
        meta_before = dict(data.meta_info)
        result, _ = stage(data)
        assert (data.batch == tensors_before).all()
        assert set(data.non_tensor_batch) == columns_before
        assert data.meta_info == meta_before
        assert result.meta_info is not data.meta_info
        assert result.meta_info["note"] == "kept"
        data = result
    assert data.meta_info["global_token_num"] == [14, 15, 13, 14]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("directional_gain_gamma", 0),
        ("oracle_reward_gate_beta", math.inf),
        ("detached_oracle_advantage_scale", -1),
        ("detached_oracle_match_best_ratio", math.nan),
        ("detached_oracle_match_best_min", 2),
    ],
)
def test_a_bad_setting_is_named_with_its_value(key, value):
    with pytest.raises(ValueError, match=f"{key}={value}"):
        compute_orarl_advantages(reward_batch([0, 1], oracle=1), **{key: value})


def test_a_nan_reward_is_refused_with_its_row():
    with pytest.raises(ValueError, match=r"reward.*\[1\].*nan"):
        compute_orarl_advantages(reward_batch([0, math.nan], oracle=1))


@pytest.fixture
def with_advantages():
    data, _ = compute_orarl_advantages(reward_batch([0, 1], oracle=1))
    return data


def test_the_correction_refuses_a_minimum_scale_above_one(with_advantages):
    with pytest.raises(ValueError, match="post_selection_rms_min_scale=1.5"):
        correct_orarl_advantages(with_advantages, post_selection_rms_min_scale=1.5)


def test_the_correction_refuses_an_infinite_advantage(with_advantages):
    with_advantages.batch["advantages"][0, 0] = math.inf
    with pytest.raises(ValueError, match=r"advantage.*\[0\].*inf"):
        correct_orarl_advantages(with_advantages)


@pytest.mark.parametrize("stage", [compute_orarl_advantages, correct_orarl_advantages])
def test_a_group_without_an_oracle_is_named(with_advantages, stage):
    with pytest.raises(ValueError, match="'g0'.* 0 oracle"):
        stage(with_advantages[:2])
