import math

import numpy as np
import pytest
import torch
from verl.trainer.ppo import core_algos

from orarl.algorithm import compute_grpo_advantages, compute_opmd_advantages
from orarl.algorithm.advantages import STRATEGIES, filter_by_reward_variance, get_strategy
from tests.helpers.runs import ROOT
from tests.helpers.tiny import advantages, reward_batch

LEAVE_ONE_OUT = f"{ROOT}/examples/my_method.py:leave_one_out"
LOGAVGEXP = {"baseline": "logavgexp"}


@pytest.mark.parametrize(
    ("name", "settings", "rewards", "expected", "metric", "value"),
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
def test_worked_examples(name, settings, rewards, expected, metric, value):
    data, metrics = get_strategy(name)(reward_batch(rewards), **settings)
    assert advantages(data) == pytest.approx(expected, abs=1e-4)
    for how in ("mean", "max", "min"):
        assert metrics[f"group_advantages/{metric}/{how}"] == pytest.approx(value, abs=1e-4)
    assert torch.equal(data.batch["returns"], data.batch["advantages"])
    assert data.batch["returns"].data_ptr() != data.batch["advantages"].data_ptr()


@pytest.mark.parametrize("name", ["grpo", "opmd", LEAVE_ONE_OUT])
def test_flat_groups_get_exactly_zero_and_others_stay_of_order_one(name):
    assert not any(advantages(get_strategy(name)(reward_batch([0.2] * 8, [0.7], [1, 1 + 5e-7], [1e6, 1e6 + 0.5]))[0]))
    assert 0.1 < max(map(abs, advantages(get_strategy(name)(reward_batch([0.35] * 7 + [0]))[0]))) < 3


def test_grpo_agrees_with_verl_on_scattered_groups():
    generator = np.random.default_rng(0)
    data = reward_batch(*(generator.random(size).tolist() for size in (2, 8, 5, 8)))[generator.permutation(23)]
    theirs, _ = core_algos.compute_grpo_outcome_advantage(
        data.batch["token_level_rewards"].clone(), data.batch["response_mask"], data.non_tensor_batch["uid"]
    )
    torch.testing.assert_close(compute_grpo_advantages(data)[0].batch["advantages"], theirs)


def test_the_filter_counts_the_oracle_and_keeps_row_order():
    data = reward_batch([0] * 8, [1] * 8, [0] * 8, oracle=1)
    kept, metrics = filter_by_reward_variance(data)
    assert kept.non_tensor_batch["row"].tolist() == [*range(8), *range(16, 25), 26]
    assert (metrics["filter/groups_kept"], metrics["filter/groups_dropped"]) == (2, 1)
    assert metrics["add_strategy_time"] > 0
    assert [len(filter_by_reward_variance(data, variance_threshold=t)[0]) for t in (0.0987, 0.0988)] == [18, 0]
    assert len(filter_by_reward_variance(reward_batch([0.1] * 3, [0.5]))[0]) == 0


def test_grouping_by_run_and_step():
    data = reward_batch([1, 0, 3, 5], run_id=np.array([0, 0, 1, 1]), turn=np.array([0, 1, 0, 1]))
    assert advantages(compute_opmd_advantages(data, group_by="run")[0]) == [0.5, -0.5, -1, 1]
    assert advantages(compute_opmd_advantages(data, group_by="step")[0]) == [-1, -2.5, 1, 2.5]
    with pytest.raises(ValueError, match="lacks 'turn'"):
        compute_opmd_advantages(reward_batch([0, 1]), group_by="step")


def test_the_registry():
    with pytest.raises(ValueError, match="Did you mean grpo"):
        get_strategy("gpro")
    for strategy in STRATEGIES.values():
        data, metrics = strategy(reward_batch([1, 0])[:0])
        assert (len(data), metrics) == (0, {})
        with pytest.raises(ValueError, match="non-finite"):
            strategy(reward_batch([1, math.inf]))


@pytest.mark.parametrize("setting", [{"tau": 0}, {"baseline": "max"}, {"group_by": "prompt"}])
def test_bad_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        compute_opmd_advantages(reward_batch([0, 1]), **setting)
