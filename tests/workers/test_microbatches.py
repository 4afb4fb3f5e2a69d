import random

import numpy as np
import pytest

from orarl.batch import make_batch
from orarl.types import Media, Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.microbatches import Budget, plan


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_every_row_runs_once_and_within_budget(shared, whole):
    generator = random.Random(0)
    groups = {uid: list(range(uid * 5, uid * 5 + 5)) for uid in range(30)}
    prompts = {uid: generator.randint(1, 40) for uid in groups}
    lengths = [generator.randint(1, 30) for _ in range(150)]
    passes = plan(groups, prompts, lengths, budget=Budget(100, 100), shared=shared, whole_groups=whole)
    assert [row for batch in passes for rows in batch.values() for row in rows] == list(range(150))
    for batch in passes:
        sizes = [prompts[uid] + lengths[row] for uid, rows in batch.items() for row in rows]
        packed = sum(prompts[uid] + sum(lengths[row] for row in rows) for uid, rows in batch.items())
        assert (packed if shared else len(sizes) * max(sizes)) <= 100 or (whole and len(batch) == 1)
        assert not whole or all(len(rows) == 5 for rows in batch.values())


def test_a_prompt_over_budget_is_not_repeated_for_each_row():
    def passes(most):
        return plan({"a": [0, 1]}, {"a": 500}, [9, 9], budget=Budget(100, most), shared=True, whole_groups=False)

    assert passes(1000) == [{"a": [0, 1]}] and passes(510) == [{"a": [0]}, {"a": [1]}]


def test_groups_are_balanced_over_ranks_by_cost():
    group = WorkerGroup()
    group.world_size = 2
    assert group.assign([10, 100, 30, 50, 10]) == [1, 0, 1, 1, 1]


@pytest.mark.parametrize(("media", "ranks"), [((), [0, 0, 1, 1, 1]), ((Media("image", "a", (1, 1)),), [0, 0, 0, 1, 1])])
def test_ranks_are_balanced_again_by_the_tokens_that_are_left_and_media_stay(media, ranks):
    group = WorkerGroup()
    group.world_size = 2
    prompts = [Prompt(np.arange(5), media)] * 2 + [Prompt(np.arange(6), media), *(Prompt(np.arange(n)) for n in (7, 8))]
    masks = [np.ones(length) for length in (40, 50, 60, 1, 2)]
    data = make_batch(uid=list("aabcd"), prompt=prompts, rank=[0, 0, 0, 0, 1], attention_mask=masks)
    assert group.balanced(data).tolist() == ranks
