import json
import random
import shutil
from collections import Counter

import pytest

from orarl.data.bag import ShuffleBag
from orarl.data.curriculum import Mixture, Unlock, apportion, record_level, mixture_shares
from orarl.data.samplers import choose_pool
from orarl.data.settings import SamplerConfig
from orarl.errors import InputError
from orarl.types import Record
from tests.helpers import tiny
from tests.helpers.runs import responses, series, untimed

LEVELS = [1] * 40 + [2] * 20 + [3] * 10
RECORDS = [Record(str(number), "", "", "", {"level": level}) for number, level in enumerate(LEVELS)]


def make(kind, steps=3, shuffle=True, levels=LEVELS, **settings):
    return kind(levels, SamplerConfig(**settings), steps, 42, shuffle)


@pytest.mark.parametrize(
    ("step", "shares", "counts", "exposed"),
    [
        (0, [0.8805, 0.1192, 0.0003], [14, 2, 0], [10, 5, 3]),
        (1, [0.1065, 0.7870, 0.1065], [2, 12, 2], [25, 13, 7]),
        (2, [0.1000, 0.1073, 0.7927], [1, 2, 13], [40, 20, 10]),
    ],
)
def test_the_mixture_table(step, shares, counts, exposed):
    subject = make(Mixture)
    assert subject.shares(step / 2) == pytest.approx(shares, abs=5e-5)
    drawn = Counter(LEVELS[row] for row in subject.draw(16, step))
    assert [drawn[level] for level in (1, 2, 3)] == counts
    for level, size in enumerate(exposed, 1):
        bucket = [row for row in range(70) if LEVELS[row] == level]
        random.Random(42 + (level + 1) * 1000003).shuffle(bucket)
        assert set(subject.bags[level - 1].draw(100)) == set(bucket[:size])


def test_the_unlock_table_and_its_least_rows():
    assert [make(Unlock).pool_sizes(d) for d in (0, 0.5, 1)] == [[10, 0, 0], [25, 13, 0], [40, 20, 10]]
    assert make(Unlock, fraction_at_start=0, min_total_tasks=45, initial_max_tool_calls=2).pool_sizes(0) == [40, 5, 0]
    assert make(Unlock, fraction_at_start=0, min_total_tasks=0).pool_sizes(0) == [1, 0, 0]


def test_edges_of_the_schedule_and_the_mixture():
    assert [make(Unlock, steps=5).difficulty(step) for step in (-1, 1, 9)] == [0, 0.25, 1]
    assert make(Unlock, steps=1).difficulty(0) == 1
    assert mixture_shares([1, 2, 3], 2.5, 0, 0.1) == mixture_shares([1, 2, 3], 2.5, 1e-200, 0.1) == [0, 1, 0]
    assert apportion([-1, 0, 0], 4) == [2, 1, 1] and apportion([-1, 1], 3) == [0, 3]
    assert make(Mixture).draw(0, 0) == make(Mixture).draw(-1, 0) == make(Unlock).draw(-1, 0) == []
    assert max(LEVELS[row] for row in make(Mixture, final_max_tool_calls=2).draw(99, 2)) == 2
    with pytest.raises(InputError, match="initial_max_tool_calls=4 is above the last level, 3"):
        make(Mixture, initial_max_tool_calls=4)


@pytest.mark.parametrize("seed", range(20))
def test_counts_sum_to_the_batch_and_the_unlocked_set_only_grows(seed):
    generator = random.Random(seed)
    levels = generator.choices([0, 1, 2, 4, 7], k=generator.randint(1, 60))
    settings = {"fraction_at_start": generator.random(), "min_total_tasks": generator.randint(0, 30)}
    mixture = make(Mixture, 12, levels=levels, mixture_sigma=generator.random(), initial_max_tool_calls=0, **settings)
    unlock, before = make(Unlock, 12, levels=levels, **settings), set()
    for step in range(13):
        size = generator.randint(1, 40)
        assert len(mixture.draw(size, step)) == size
        now = set(unlock.draw(2 * len(levels), step))
        assert now >= before
        before = now
    assert len(before) == len(levels)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_no_repeat_within_a_cycle_while_the_pool_changes(seed, shuffle):
    generator, bag, cycle = random.Random(seed), ShuffleBag([range(30)], seed, shuffle), set()
    for _ in range(100):
        size = generator.randint(1, 30) if generator.random() < 0.1 else min(30, bag.sizes[0] + generator.randint(0, 2))
        cycle = set() if len(cycle) == bag.sizes[0] else cycle & set(range(size))
        bag.resize([size])
        for row in bag.draw(generator.randint(1, 4)):
            cycle = set() if len(cycle) == size else cycle
            assert row < size and row not in cycle
            cycle.add(row)


def test_new_rows_enter_an_unshuffled_cycle_anywhere_and_the_others_keep_their_order():
    places = set()
    for seed in range(60):
        bag = ShuffleBag([range(6)], seed, shuffle=False)
        bag.resize([5])
        rows = bag.draw(1)
        bag.resize([6])
        rows += bag.draw(5)
        places.add(rows.index(5))
        assert [row for row in rows if row != 5] == [0, 1, 2, 3, 4]
    assert places == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("kind", [Mixture, Unlock])
def test_a_restored_curriculum_draws_the_same_and_keeps_its_first_length(kind):
    first, second = make(kind, steps=12), make(kind, steps=99)
    for step in range(5):
        first.draw(7, step)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [first.draw(7, step) for step in range(5, 20)] == [second.draw(7, step) for step in range(5, 20)]


def test_ranges_ids_and_fixed_lengths():
    def pool(**settings):
        return [int(record.where) for record in choose_pool(SamplerConfig(**settings), RECORDS, 42)]

    assert pool(start=-4, end=3) == [0, 1, 2] and pool(start=68, end=999) == pool(start=68) == [68, 69]
    assert pool(start=9, task_ids=[5, 2]) == [5, 2]
    assert len(set(pool(length=70))) == 70 and len(set(pool(length=9))) == 9
    assert len(pool(end=3, length=50)) == 50 and set(pool(end=3, length=50)) == {0, 1, 2}
    for settings, message in (({"start": 70}, "leave none of 70"), ({"task_ids": [70]}, "no row 70")):
        with pytest.raises(InputError, match=message):
            pool(**settings)


def test_a_rows_level():
    calls = [{"name": "a"}] * 3
    rows = {"level": " 2", "tool_calls": calls}, {"tool_calls": json.dumps(calls)}, {"level": 0.0}, {"tool_calls": []}
    assert [record_level(Record("", "", "", "", row)) for row in rows] == [2, 3, 0, 0]
    for row, message in (({}, "neither a level"), ({"level": "hard"}, "'hard'"), ({"tool_calls": [1]}, "a call must")):
        with pytest.raises(InputError, match=f"row 3.*{message}"):
            record_level(Record("row 3", "", "", "", row))


@pytest.mark.parametrize("name", ["mixture", "unlock"])
def test_a_run_resumed_mid_cycle_is_the_unbroken_one(train, tmp_path, name):
    rows = tiny.write_jsonl(
        tmp_path / "rows.jsonl", [row | {"level": 1 + n % 3} for n, row in enumerate(tiny.rows(45))]
    )
    settings = (
        f"sampler={name}",
        f"data.train_files={rows}",
        "trainer.steps=6",
        "trainer.save_every=2",
        "trainer.keep_last=3",
    )
    run = train(*settings, folder="run")
    drawn, metrics = responses(run), untimed(run)
    assert series(run, "curriculum/difficulty") == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    assert [sum(row[f"curriculum/draws/{level}"] for level in (1, 2, 3)) for row in metrics[1:]] == [4] * 6
    assert series(run, "curriculum/coverage")[-1] == len({where for where, _ in drawn}) / 45
    for step in (4, 6):
        shutil.rmtree(run.checkpoints.path(step))
    assert (responses(train(*settings, folder="run")), untimed(run)) == (drawn, metrics)
    with pytest.raises(InputError, match="sampler.fraction_at_start was 0.25"):
        train(*settings, "sampler.fraction_at_start=0.5", folder="run")
