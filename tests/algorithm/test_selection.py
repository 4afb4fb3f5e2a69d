"""The contract of OraRL's selection, as docs/methods.md states it."""

import math

import numpy as np
import pytest
import torch

from orarl.algorithm import select_orarl_rollouts
from orarl.algorithm.selection import keep_budget
from tests.helpers.tiny import advantage_batch

SETTINGS = {"n_rollouts": 8, "prune_ratio": 0.5, "world_size": 1, "positive_quota": 1, "negative_quota": 2}
MIXED_SCORES = [0.1, -0.5, 0.4, -0.2, 0, -0.3, 0.2, 0]


def select(data, **changes):
    return select_orarl_rollouts(data, **(SETTINGS | changes))


@pytest.mark.parametrize(
    ("scores", "kept_rows", "n_cross_sign", "n_zero"),
    [
        (MIXED_SCORES, [1, 2, 5], 0, 0),
        ([0.1, 0.2, 0.3, 0.4, 0, 0, 0, 0], [1, 2, 3], 2, 0),
        ([-0.1] * 8, [0, 1, 2], 1, 0),  # ties go by row, whatever the rows' lengths
        ([0, 0, 0, 0, 0, 0, 0, -0.1], [0, 1, 7], 0, 2),
        ([0, 0, 0, 0, 0, 0.2, 0.3, 0], [0, 5, 6], 1, 1),
        ([math.nan] * 5 + [0, 1, -1], [5, 6, 7], 0, 1),
    ],
)
def test_slots_go_by_quota_then_to_the_other_sign_then_to_zeros(scores, kept_rows, n_cross_sign, n_zero):
    data, metrics = select(advantage_batch(scores, oracle=-9))
    assert data.non_tensor_batch["row"].tolist() == [*kept_rows, 8]
    assert metrics["orarl/selection/cross_sign_fallback_rows"] == n_cross_sign
    assert metrics["orarl/selection/zero_fallback_rows"] == n_zero


def test_every_metric_and_the_token_counts_are_reported():
    data, metrics = select(advantage_batch(MIXED_SCORES, [0] * 8, oracle=0.6), world_size=4)
    expected = {
        "groups": 2,
        "oracle_rows_forced": 2,
        "keep_per_group": 4,
        "kept_rows": 8,
        "dropped_rows": 10,
        "effective_keep_ratio": 4 / 9,
        "positive_policy_rows_kept": 1,
        "negative_policy_rows_kept": 2,
        "zero_policy_rows_kept": 3,
        "cross_sign_fallback_rows": 0,
        "zero_fallback_rows": 3,
        "abs_advantage_kept_mean": 2.4 / 8,
        "abs_advantage_dropped_mean": 0.5 / 10,
    }
    assert metrics == pytest.approx({f"orarl/selection/{name}": value for name, value in expected.items()})
    assert {type(value) for value in metrics.values()} == {float}
    assert data.meta_info == {"note": "kept", "global_token_num": data.batch["attention_mask"].sum(1).tolist()}


def test_it_takes_scattered_groups_another_oracle_key_and_nan_outside_the_mask():
    data = advantage_batch(MIXED_SCORES, MIXED_SCORES[::-1], oracle=0)[np.random.default_rng(0).permutation(18)]
    data.non_tensor_batch["gold"] = data.non_tensor_batch.pop("is_oracle_row").astype(int).astype(object)
    data.batch["advantages"][data.batch["response_mask"] == 0] = math.nan

    result, _ = select(data, oracle_key="gold")
    kept_rows = {1, 2, 5, 10, 13, 14, 16, 17}
    in_input_order = [row for row in data.non_tensor_batch["row"] if row in kept_rows]
    assert result.non_tensor_batch["row"].tolist() == in_input_order


@pytest.mark.parametrize(
    ("n_rollouts", "prune_ratio", "n_kept"), [(10, 0.8, 2), (10, 0.9, 1), (8, 0.5, 4), (2, 0.99, 1), (100, 0.07, 93)]
)
def test_the_number_of_kept_rows_is_an_exact_floor(n_rollouts, prune_ratio, n_kept):
    assert keep_budget(n_rollouts, prune_ratio) == n_kept


def test_errors_come_in_the_order_of_the_contract():
    # Everything is wrong at first, and mending one fault uncovers the next.
    complete = advantage_batch([math.nan] * 8, oracle=1)
    data = complete.select(batch_keys=["response_mask"], non_tensor_batch_keys=[])
    settings = {"prune_ratio": 1, "n_rollouts": 1, "world_size": 0, "positive_quota": -1, "negative_quota": 2}

    def assert_raises(error_type, pattern):
        with pytest.raises(error_type, match=pattern):
            select_orarl_rollouts(data, **settings)

    for key, next_value in [
        ("prune_ratio", 0.5),
        ("n_rollouts", 9),
        ("world_size", 3),
        ("positive_quota", 2),  # which is no longer negative, but one too many
        ("positive_quota", 1),
    ]:
        assert_raises(ValueError, f"{key}={settings[key]} ")
        settings[key] = next_value

    assert_raises(ValueError, r"\['advantages', 'attention_mask'\]")
    data.batch["advantages"] = torch.zeros(9, 2)
    data.batch["attention_mask"] = complete.batch["attention_mask"]
    assert_raises(ValueError, "'uid'")
    data.non_tensor_batch["uid"] = complete.non_tensor_batch["uid"]
    assert_raises(ValueError, "'is_oracle_row'")
    data.non_tensor_batch["is_oracle_row"] = np.ones(2)
    assert_raises(ValueError, r"\(9, 2\).*\(9, 5\)")
    data.batch["advantages"] = complete.batch["advantages"]
    assert_raises(ValueError, "2 is_oracle_row.* 9 rows")
    data.non_tensor_batch["is_oracle_row"] = np.ones(9)
    assert_raises(ValueError, "'g0'.* 9 oracle")
    data.non_tensor_batch["is_oracle_row"] = complete.non_tensor_batch["is_oracle_row"]
    assert_raises(ValueError, "'g0'.* 8 policy.*n_rollouts=9")
    settings["n_rollouts"] = 8
    assert_raises(RuntimeError, "'g0'.* 0 of 3")
    data.batch["advantages"] = torch.zeros(9, 5)
    assert_raises(RuntimeError, " 4 .*world_size=3")
