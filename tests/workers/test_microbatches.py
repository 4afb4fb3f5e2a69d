import random

import pytest

from orarl.workers.group import WorkerGroup
from orarl.workers.microbatches import plan


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_every_row_runs_once_and_within_budget(shared, whole):
    generator = random.Random(0)
    groups = {uid: list(range(uid * 5, uid * 5 + 5)) for uid in range(30)}
    prompts = {uid: generator.randint(1, 40) for uid in groups}
    lengths = [generator.randint(1, 30) for _ in range(150)]
    passes = plan(groups, prompts, lengths, budget=100, shared=shared, whole_groups=whole)
    assert [row for batch in passes for rows in batch.values() for row in rows] == list(range(150))
    for batch in passes:
        sizes = [prompts[uid] + lengths[row] for uid, rows in batch.items() for row in rows]
        packed = sum(prompts[uid] + sum(lengths[row] for row in rows) for uid, rows in batch.items())
        assert (packed if shared else len(sizes) * max(sizes)) <= 100 or (whole and len(batch) == 1)
        assert not whole or all(len(rows) == 5 for rows in batch.values())


def test_a_prompt_over_budget_is_not_repeated_for_each_row():
    assert plan({"a": [0, 1]}, {"a": 500}, [9, 9], budget=100, shared=True, whole_groups=False) == [{"a": [0, 1]}]


def test_groups_are_balanced_over_ranks_by_cost():
    group = WorkerGroup()
    group.world_size = 2
    assert group.assign([10, 100, 30, 50, 10]) == [1, 0, 1, 1, 1]
