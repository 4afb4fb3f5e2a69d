"""How rows are cut into micro-batches, and balanced over ranks."""

import random

import pytest

from orarl.workers.group import WorkerGroup
from orarl.workers.microbatches import Budget, plan_micro_batches

GROUP_SIZE = 5


@pytest.fixture
def two_ranks():
    group = WorkerGroup()
    group.world_size = 2
    return group


def count_tokens(micro_batch, prompt_tokens, response_tokens, packed):
    packed_tokens = 0
    row_lengths = []
    for uid, rows in micro_batch.items():
        packed_tokens += prompt_tokens[uid] + sum(response_tokens[row] for row in rows)
        row_lengths += [prompt_tokens[uid] + response_tokens[row] for row in rows]
    return packed_tokens if packed else len(row_lengths) * max(row_lengths)


@pytest.mark.parametrize("whole_groups", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_every_row_runs_once_and_within_budget(packed, whole_groups):
    generator = random.Random(0)
    groups = {uid: list(range(uid * GROUP_SIZE, (uid + 1) * GROUP_SIZE)) for uid in range(30)}
    prompt_tokens = {uid: generator.randint(1, 40) for uid in groups}
    response_tokens = [generator.randint(1, 30) for _ in range(30 * GROUP_SIZE)]
    micro_batches = plan_micro_batches(
        groups, prompt_tokens, response_tokens, budget=Budget(100, 100), shared=packed, whole_groups=whole_groups
    )

    planned_rows = []
    for micro_batch in micro_batches:
        could_be_smaller = not whole_groups or len(micro_batch) > 1
        if could_be_smaller:
            assert count_tokens(micro_batch, prompt_tokens, response_tokens, packed) <= 100
        for rows in micro_batch.values():
            planned_rows += rows
            if whole_groups:
                assert len(rows) == GROUP_SIZE
    assert planned_rows == list(range(len(response_tokens)))


@pytest.mark.parametrize(("max_tokens", "expected"), [(1000, [{"a": [0, 1]}]), (510, [{"a": [0]}, {"a": [1]}])])
def test_a_prompt_over_budget_is_repeated_only_past_the_hard_limit(max_tokens, expected):
    budget = Budget(100, max_tokens)
    assert (
        plan_micro_batches({"a": [0, 1]}, {"a": 500}, [9, 9], budget=budget, shared=True, whole_groups=False)
        == expected
    )
