"""The advantage estimators that need no oracle, and the variance filter."""

import math

import numpy as np
import pytest
import torch
from verl.trainer.ppo import core_algos

from orarl.algorithm import compute_grpo_advantages, compute_opmd_advantages
from orarl.algorithm.advantages import STRATEGIES, filter_by_reward_variance, get_strategy
from tests.helpers.runs import ROOT
from tests.helpers.tiny import advantages, reward_batch

CUSTOM_ESTIMATOR = f"{ROOT}/examples/my_method.py:leave_one_out"
LOGAVGEXP = {"baseline": "logavgexp"}


@pytest.mark.parametrize(
    ("name", "settings", "rewards", "expected", "metric", "metric_value"),
    [
        ("grpo", {}, [1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5], "reward_std", 0.5),
        ("grpo", {}, [0.2, 0.5, 0.8], [-1, 0, 1], "reward_std", 0.3),
        ("grpo", {"scale_rewards": False}, [0.2, 0.5, 0.8], [-0.3, 0, 0.3], "reward_mean", 0.5),
        ("opmd", {}, [1, 0, 0, 0], [0.75, -0.25, -0.25, -0.25], "group_baseline", 0.25),
        ("opmd", LOGAVGEXP, [1, 0, 0, 0], [0.6426] + [-0.3574] * 3, "group_baseline", 0.3574),
        ("opmd", LOGAVGEXP | {"tau": 0.5}, [1, 0, 0, 0], [0.5228] + [-0.4772] * 3, "group_baseline", 0.4772),
        ("opmd", LOGAVGEXP | {"tau": 1e-9}, [1000, 0], [0, -1000], "group_baseline", 1000),
        ("opmd", LOGAVGEXP | {"tau": 1e15}, [1, 0], [0.5, -0.5], "group_baseline", 0.5),
        ("grpo", {}, [0.7], [0], "reward_mean", 0.7),
        ("opmd", {}, [0.7], [0], "group_baseline", 0.7),
    ],
)
def test_advantages_and_metrics_match_worked_examples(name, settings, rewards, expected, metric, metric_value):
    data, metrics = get_strategy(name)(reward_batch(rewards), **settings)
    assert advantages(data) == pytest.approx(expected, abs=1e-4)
    for reduction in ("mean", "max", "min"):
        assert metrics[f"group_advantages/{metric}/{reduction}"] == pytest.approx(metric_value, abs=1e-4)


@pytest.mark.parametrize("name", ["grpo", "opmd"])
def test_the_returns_are_a_copy_of_the_advantages(name):
    data, _ = get_strategy(name)(reward_batch([1, 0, 0, 0]))
    assert torch.equal(data.batch["returns"], data.batch["advantages"])
    assert data.batch["returns"].data_ptr() != data.batch["advantages"].data_ptr()


@pytest.mark.parametrize("name", ["grpo", "opmd", CUSTOM_ESTIMATOR])
def test_flat_groups_get_exactly_zero(name):
    data, _ = get_strategy(name)(reward_batch([0.2] * 8, [0.7], [1, 1 + 5e-7], [1e6, 1e6 + 0.5]))
    assert set(advantages(data)) == {0}


@pytest.mark.parametrize("name", ["grpo", "opmd", CUSTOM_ESTIMATOR])
def test_a_nearly_flat_group_has_advantages_of_order_one(name):
    data, _ = get_strategy(name)(reward_batch([0.35] * 7 + [0]))
    assert 0.1 < np.abs(advantages(data)).max() < 3


def test_grpo_agrees_with_verl_on_scattered_groups():
    generator = np.random.default_rng(0)
    groups = [generator.random(size).tolist() for size in (2, 8, 5, 8)]
    data = reward_batch(*groups)[generator.permutation(23)]
    expected, _ = core_algos.compute_grpo_outcome_advantage(
        data.batch["token_level_rewards"].clone(), data.batch["response_mask"], data.non_tensor_batch["uid"]
    )
    result, _ = compute_grpo_advantages(data)
    torch.testing.assert_close(result.batch["advantages"], expected)


@pytest.mark.parametrize(("group_by", "expected"), [("run", [0.5, -0.5, -1, 1]), ("step", [-1, -2.5, 1, 2.5])])
def test_rows_can_be_grouped_by_episode_or_by_turn(group_by, expected):
    data = reward_batch([1, 0, 3, 5], run_id=np.array([0, 0, 1, 1]), turn=np.array([0, 1, 0, 1]))
    result, _ = compute_opmd_advantages(data, group_by=group_by)
    assert advantages(result) == expected


def test_grouping_by_turn_names_the_missing_column():
    with pytest.raises(ValueError, match="'turn'"):
        compute_opmd_advantages(reward_batch([0, 1]), group_by="step")


def test_a_mistyped_estimator_gets_a_suggestion():
    with pytest.raises(ValueError, match="algorithm.estimator=gpro.*Did you mean grpo"):
        get_strategy("gpro")


@pytest.mark.parametrize("name", STRATEGIES)
def test_an_empty_batch_passes_through(name):
    data, metrics = get_strategy(name)(reward_batch([1, 0])[:0])
    assert len(data) == 0
    assert metrics == {}


@pytest.mark.parametrize("name", STRATEGIES)
def test_an_infinite_reward_is_refused(name):
    with pytest.raises(ValueError, match=r"reward.*\[1.*inf"):
        get_strategy(name)(reward_batch([1, math.inf]))


@pytest.mark.parametrize(("key", "value"), [("tau", 0), ("baseline", "max"), ("group_by", "prompt")])
def test_a_bad_setting_is_named_with_its_value(key, value):
    with pytest.raises(ValueError, match=f"{key}={value!r}"):
        compute_opmd_advantages(reward_batch([0, 1]), **{key: value})


def make_groups_that_are_flat_without_their_oracle():
    return reward_batch([0] * 8, [1] * 8, [0] * 8, oracle=1)


def test_the_filter_counts_the_oracle_and_keeps_row_order():
    kept, metrics = filter_by_reward_variance(make_groups_that_are_flat_without_their_oracle())
    assert kept.non_tensor_batch["row"].tolist() == [*range(8), *range(16, 25), 26]
    assert metrics["filter/groups_kept"] == 2
    assert metrics["filter/groups_dropped"] == 1
    assert metrics["add_strategy_time"] > 0


@pytest.mark.parametrize(("threshold", "n_kept"), [(0.0987, 18), (0.0988, 0)])
def test_the_filters_threshold_is_on_the_population_variance(threshold, n_kept):
    kept, _ = filter_by_reward_variance(make_groups_that_are_flat_without_their_oracle(), variance_threshold=threshold)
    assert len(kept) == n_kept


def test_the_filter_drops_flat_groups_and_single_rows():
    kept, _ = filter_by_reward_variance(reward_batch([0.1] * 3, [0.5]))
    assert len(kept) == 0
