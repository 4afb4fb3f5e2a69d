"""Under `auto`, a group keeps its oracle only where RL alone would stall."""

import pytest

from orarl.algorithm import compute_grpo_advantages
from orarl.algorithm.oracle_fallback import keep_oracles_of_stalled_groups
from orarl.batch import oracle_rows
from tests.helpers.tiny import advantages, reward_batch


@pytest.mark.parametrize(
    ("samples", "is_kept"),
    [([0, 0, 0], True), ([-1, -1], True), ([0.5, 0.5], True), ([0, 0.1], False), ([1, 1], False), ([2, 2], False)],
)
def test_the_oracle_stays_where_all_samples_fail_alike(samples, is_kept):
    data, metrics = keep_oracles_of_stalled_groups(reward_batch(samples, oracle=1))
    assert len(data) == len(samples) + is_kept
    assert metrics == {"orarl/fallback_share": float(is_kept)}


def test_other_groups_get_plain_grpo_and_a_kept_oracle_counts_as_a_lucky_sample():
    data, _ = keep_oracles_of_stalled_groups(reward_batch([0, 1, 0], [0, 0, 0], oracle=1))
    assert list(data.non_tensor_batch["uid"][oracle_rows(data)]) == ["g1"]
    plain, _ = compute_grpo_advantages(reward_batch([0, 1, 0], [0, 0, 0, 1]))
    assert advantages(compute_grpo_advantages(data)[0]) == pytest.approx(advantages(plain))
