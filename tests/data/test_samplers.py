"""The shuffle bag, the samplers that take turns among bags, and the choice of the records to train on."""

import json
import random
from collections import Counter

import pytest

from orarl.data.bag import ShuffleBag
from orarl.data.samplers import build_sampler, choose_pool
from orarl.data.settings import DataConfig, SamplerConfig
from orarl.errors import InputError
from orarl.types import Record

# The first file has 7 records of the task b, and the second 3 of the task a.
RECORDS = [Record("", "", "", "b", file=0)] * 7 + [Record("", "", "", "a", file=1)] * 3


def restore_through_json(source, target):
    target.load_state_dict(json.loads(json.dumps(source.state_dict())))


def test_each_cycle_of_a_bag_is_another_permutation():
    bag = ShuffleBag([range(10)], seed=0)
    drawn = []
    for _ in range(5):
        drawn += bag.draw(4)
    assert sorted(drawn[:10]) == list(range(10))
    assert sorted(drawn[10:]) == list(range(10))
    assert drawn[:10] != drawn[10:]


def test_a_restored_bag_draws_the_same():
    bag = ShuffleBag([range(10)], seed=0)
    bag.draw(23)
    restored = ShuffleBag([range(10)], seed=1)
    restore_through_json(bag, restored)
    assert restored.draw(25) == bag.draw(25)


def test_an_unshuffled_bag_draws_in_order():
    assert ShuffleBag([range(3)], seed=0, shuffle=False).draw(5) == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("count", [0, -1])
def test_a_bag_draws_nothing_for_a_count_below_one(count):
    assert ShuffleBag([range(3)], seed=0).draw(count) == []


def test_an_empty_bag_cannot_be_drawn_from():
    with pytest.raises(ValueError, match="empty"):
        ShuffleBag([], seed=0).draw(1)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_a_bag_repeats_nothing_within_a_cycle_while_its_pool_changes(seed, shuffle):
    generator = random.Random(seed)
    bag = ShuffleBag([range(30)], seed, shuffle)
    size = 30
    seen_in_cycle = set()
    for _ in range(100):
        if len(seen_in_cycle) == size:
            seen_in_cycle.clear()
        jumps = generator.random() < 0.1
        size = generator.randint(1, 30) if jumps else min(30, size + generator.randint(0, 2))
        seen_in_cycle &= set(range(size))

        bag.resize([size])
        for index in bag.draw(generator.randint(1, 4)):
            if len(seen_in_cycle) == size:
                seen_in_cycle.clear()
            assert index < size
            assert index not in seen_in_cycle
            seen_in_cycle.add(index)


def test_a_new_index_enters_an_unshuffled_cycle_anywhere_and_the_others_keep_their_order():
    positions = set()
    for seed in range(60):
        bag = ShuffleBag([range(6)], seed, shuffle=False)
        bag.resize([5])
        drawn = bag.draw(1)
        bag.resize([6])
        drawn += bag.draw(5)
        positions.add(drawn.index(5))
        assert [index for index in drawn if index != 5] == [0, 1, 2, 3, 4]
    assert positions == {1, 2, 3, 4, 5}


def make_sampler(prompts_per_step=2, **settings):
    data = DataConfig(train_files=["x", "y"], prompts_per_step=prompts_per_step, **settings)
    return build_sampler(SamplerConfig(), data, RECORDS, steps=1, seed=42)


def test_tasks_take_turns_in_name_order_and_partial_batches_are_dropped():
    sampler = make_sampler(group_by_task=True)
    batches = [sampler.draw(2) for _ in range(8)]
    tasks = ["".join(RECORDS[index].task for index in batch) for batch in batches]
    assert tasks == ["aa", "bb", "bb", "bb"] * 2
    first_epoch = set().union(*batches[:4])
    assert len(first_epoch) == 8


def test_a_task_with_less_than_a_batch_is_refused():
    with pytest.raises(InputError, match=r"data.group_by_task: a .*\b3\b.*data.prompts_per_step=4"):
        make_sampler(group_by_task=True, prompts_per_step=4)


def test_files_are_drawn_by_weight():
    drawn = make_sampler(file_weights=[1, 3]).draw(40)
    assert Counter(RECORDS[index].file for index in drawn) == {0: 10, 1: 30}


@pytest.mark.parametrize("settings", [{"group_by_task": True}, {"file_weights": [1, 3]}])
def test_a_restored_sampler_draws_the_same(settings):
    sampler = make_sampler(**settings)
    for _ in range(3):
        sampler.draw(2)
    restored = make_sampler(**settings)
    restore_through_json(sampler, restored)
    assert [restored.draw(2) for _ in range(9)] == [sampler.draw(2) for _ in range(9)]


def pool_of_70(**settings):
    """Return the indices that these settings choose from 70 records."""
    return choose_pool(SamplerConfig(**settings), range(70), seed=42)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"start": -4, "end": 3}, [0, 1, 2]),
        ({"start": 68, "end": 999}, [68, 69]),
        ({"start": 68}, [68, 69]),
        ({"start": 9, "task_ids": [5, 2]}, [5, 2]),
    ],
)
def test_the_pool_is_a_clamped_range_unless_indices_are_listed(settings, expected):
    assert pool_of_70(**settings) == expected


@pytest.mark.parametrize("length", [9, 70])
def test_a_length_within_the_pool_repeats_no_record(length):
    assert len(set(pool_of_70(length=length))) == length


def test_a_length_past_the_pool_repeats_its_records():
    pool = pool_of_70(end=3, length=50)
    assert len(pool) == 50
    assert set(pool) == {0, 1, 2}


@pytest.mark.parametrize(
    ("settings", "named"), [({"start": 70}, "sampler.start=70"), ({"task_ids": [70]}, "sampler.task_ids.*70")]
)
def test_a_pool_past_the_last_record_is_refused(settings, named):
    with pytest.raises(InputError, match=named):
        pool_of_70(**settings)
