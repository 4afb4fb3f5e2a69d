import math

import numpy as np
import pytest
import torch

from orarl.algorithm import select_orarl_rollouts
from orarl.algorithm.selection import keep_budget
from tests.helpers.tiny import advantage_batch

SETTINGS = {"n_rollouts": 8, "prune_ratio": 0.5, "world_size": 1, "positive_quota": 1, "negative_quota": 2}
MIXED = [0.1, -0.5, 0.4, -0.2, 0, -0.3, 0.2, 0]


def select(data, **changes):
    return select_orarl_rollouts(data, **SETTINGS | changes)


@pytest.mark.parametrize(
    ("scores", "kept", "cross_sign", "zero"),
    [
        (MIXED, [1, 2, 5], 0, 0),
        ([0.1, 0.2, 0.3, 0.4, 0, 0, 0, 0], [1, 2, 3], 2, 0),
        ([-0.1] * 8, [0, 1, 2], 1, 0),  # ties go by row, whatever the rows' lengths
        ([0, 0, 0, 0, 0, 0, 0, -0.1], [0, 1, 7], 0, 2),
        ([0, 0, 0, 0, 0, 0.2, 0.3, 0], [0, 5, 6], 1, 1),
        ([math.nan] * 5 + [0, 1, -1], [5, 6, 7], 0, 1),
    ],
)
def test_rules_in_order(scores, kept, cross_sign, zero):
    data, metrics = select(advantage_batch(scores, oracle=-9))
    assert data.non_tensor_batch["row"].tolist() == [*kept, 8]
    assert metrics["orarl/selection/cross_sign_fallback_rows"] == cross_sign
    assert metrics["orarl/selection/zero_fallback_rows"] == zero


def test_every_metric():
    data, metrics = select(advantage_batch(MIXED, [0] * 8, oracle=0.6), world_size=4)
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


def test_scattered_groups_another_oracle_key_and_values_outside_the_mask():
    data = advantage_batch(MIXED, MIXED[::-1], oracle=0)[np.random.default_rng(0).permutation(18)]
    data.non_tensor_batch["gold"] = data.non_tensor_batch.pop("is_oracle_row").astype(int).astype(object)
    data.batch["advantages"][data.batch["response_mask"] == 0] = math.nan
    result, _ = select(data, oracle_key="gold")
    assert result.non_tensor_batch["row"].tolist() == [
        row for row in data.non_tensor_batch["row"] if row in (1, 2, 5, 10, 13, 14, 16, 17)
    ]


def test_the_budget_is_an_exact_floor():
    assert [keep_budget(*case) for case in [(10, 0.8), (10, 0.9), (8, 0.5), (2, 0.99), (100, 0.07)]] == [2, 1, 4, 1, 93]


def test_errors_come_in_the_contract_order():
    """Everything is wrong at first; mending one fault uncovers the next."""
    good = advantage_batch([math.nan] * 8, oracle=1)
    data = good.select(batch_keys=["response_mask"], non_tensor_batch_keys=[])
    settings = {"prune_ratio": 1, "n_rollouts": 1, "world_size": 0, "positive_quota": -1, "negative_quota": 2}

    def fails(kind, message):
        with pytest.raises(kind, match=message):
            select_orarl_rollouts(data, **settings)

    for message, key, value in [
        ("prune_ratio=1", "prune_ratio", 0.5),
        ("n_rollouts=1", "n_rollouts", 9),
        ("world_size=0", "world_size", 3),
        ("must not be negative", "positive_quota", 2),
        ("must equal the 4 rows", "positive_quota", 1),
    ]:
        fails(ValueError, message)
        settings[key] = value
    fails(ValueError, r"\['advantages', 'attention_mask'\]")
    data.batch["advantages"], data.batch["attention_mask"] = torch.zeros(9, 2), good.batch["attention_mask"]
    fails(ValueError, "lacks 'uid'")
    data.non_tensor_batch["uid"] = good.non_tensor_batch["uid"]
    fails(ValueError, "lacks 'is_oracle_row'")
    data.non_tensor_batch["is_oracle_row"] = np.ones(2)
    fails(ValueError, r"\(9, 2\).*\(9, 5\)")
    data.batch["advantages"] = good.batch["advantages"]
    fails(ValueError, "9 uid and 2 is_oracle_row values for 9 rows")
    data.non_tensor_batch["is_oracle_row"] = np.ones(9)
    fails(ValueError, "'g0' has 9 oracle rows")
    data.non_tensor_batch["is_oracle_row"] = good.non_tensor_batch["is_oracle_row"]
    fails(ValueError, "'g0' has 8 policy rows, but n_rollouts=9")
    settings["n_rollouts"] = 8
    fails(RuntimeError, "'g0' fills 0 of 3")
    data.batch["advantages"] = torch.zeros(9, 5)
    fails(RuntimeError, "4 kept rows are not divisible by world_size=3")
