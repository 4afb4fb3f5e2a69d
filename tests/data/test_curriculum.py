"""The two curricula follow the table in docs/curriculum.md, and resume exactly."""

import json
import random
import shutil
from collections import Counter

import pytest

from orarl.data.curriculum import Mixture, Unlock, apportion, mixture_shares, record_level
from orarl.data.settings import SamplerConfig
from orarl.errors import InputError
from orarl.types import Record
from tests.helpers import tiny
from tests.helpers.runs import responses, series, untimed

LEVELS = [1] * 40 + [2] * 20 + [3] * 10
SEED = 42
THREE_CALLS = [{"name": "a"}] * 3


def make_curriculum(kind, steps=3, levels=LEVELS, **settings):
    return kind(levels, SamplerConfig(**settings), steps=steps, seed=SEED, shuffle=True)


@pytest.mark.parametrize(
    ("step", "shares", "counts", "sizes_in_play"),
    [
        (0, [0.8805, 0.1192, 0.0003], [14, 2, 0], [10, 5, 3]),
        (1, [0.1065, 0.7870, 0.1065], [2, 12, 2], [25, 13, 7]),
        (2, [0.1000, 0.1073, 0.7927], [1, 2, 13], [40, 20, 10]),
    ],
)
def test_the_mixture_follows_the_documented_table(step, shares, counts, sizes_in_play):
    mixture = make_curriculum(Mixture)
    assert mixture.shares(step / 2) == pytest.approx(shares, abs=5e-5)

    drawn_levels = Counter(LEVELS[index] for index in mixture.draw(16, step))
    assert [drawn_levels[level] for level in (1, 2, 3)] == counts

    for level, bag, size in zip((1, 2, 3), mixture.bags, sizes_in_play, strict=True):
        bucket = [index for index in range(len(LEVELS)) if LEVELS[index] == level]
        random.Random(SEED + (level + 1) * 1000003).shuffle(bucket)
        assert set(bag.draw(100)) == set(bucket[:size])


@pytest.mark.parametrize(("difficulty", "sizes"), [(0, [10, 0, 0]), (0.5, [25, 13, 0]), (1, [40, 20, 10])])
def test_unlock_follows_the_documented_table(difficulty, sizes):
    assert make_curriculum(Unlock).pool_sizes(difficulty) == sizes


def test_unlock_keeps_the_minimum_in_play_easiest_first():
    unlock = make_curriculum(Unlock, fraction_at_start=0, min_total_tasks=45, initial_max_tool_calls=2)
    assert unlock.pool_sizes(0) == [40, 5, 0]


def test_unlock_always_has_one_record_in_play():
    unlock = make_curriculum(Unlock, fraction_at_start=0, min_total_tasks=0)
    assert unlock.pool_sizes(0) == [1, 0, 0]


@pytest.mark.parametrize(("steps", "step", "difficulty"), [(5, -1, 0), (5, 1, 0.25), (5, 9, 1), (1, 0, 1)])
def test_difficulty_rises_evenly_and_stays_between_0_and_1(steps, step, difficulty):
    assert make_curriculum(Unlock, steps=steps).difficulty(step) == difficulty


@pytest.mark.parametrize("sigma", [0, 1e-200])
def test_a_mixture_without_spread_draws_only_from_the_nearest_level(sigma):
    assert mixture_shares([1, 2, 3], centre=2.5, sigma=sigma, min_easiest_share=0.1) == [0, 1, 0]


def test_a_negative_share_gets_nothing():
    assert apportion([-1, 1], 3) == [0, 3]


def test_shares_count_alike_if_none_is_positive():
    assert apportion([-1, 0, 0], 4) == [2, 1, 1]


@pytest.mark.parametrize("kind", [Mixture, Unlock])
@pytest.mark.parametrize("count", [0, -1])
def test_a_count_below_one_draws_nothing(kind, count):
    assert make_curriculum(kind).draw(count, step=0) == []


def test_the_mixture_never_goes_past_the_final_level():
    drawn = make_curriculum(Mixture, final_max_tool_calls=2).draw(99, step=2)
    assert max(LEVELS[index] for index in drawn) == 2


def test_an_initial_level_above_the_last_is_refused():
    with pytest.raises(InputError, match=r"sampler.initial_max_tool_calls=4.*\b3\b"):
        make_curriculum(Mixture, initial_max_tool_calls=4)


def random_settings(generator):
    return {
        "levels": generator.choices([0, 1, 2, 4, 7], k=generator.randint(1, 60)),
        "fraction_at_start": generator.random(),
        "min_total_tasks": generator.randint(0, 30),
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_mixture_fills_a_batch_of_any_size(seed):
    generator = random.Random(seed)
    settings = random_settings(generator)
    mixture = make_curriculum(Mixture, 12, mixture_sigma=generator.random(), initial_max_tool_calls=0, **settings)
    for step in range(13):
        size = generator.randint(1, 40)
        assert len(mixture.draw(size, step)) == size


@pytest.mark.parametrize("seed", range(20))
def test_the_unlocked_records_only_grow_until_they_are_all(seed):
    unlock = make_curriculum(Unlock, 12, **random_settings(random.Random(seed)))
    num_records = len(unlock.levels)
    previous = set()
    for step in range(13):
        in_play = set(unlock.draw(2 * num_records, step))
        assert in_play >= previous
        previous = in_play
    assert len(previous) == num_records


@pytest.mark.parametrize("kind", [Mixture, Unlock])
def test_a_restored_curriculum_draws_the_same_and_keeps_its_first_length(kind):
    original = make_curriculum(kind, steps=12)
    for step in range(5):
        original.draw(7, step)
    restored = make_curriculum(kind, steps=99)
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    for step in range(5, 20):
        assert restored.draw(7, step) == original.draw(7, step)


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({"level": " 2", "tool_calls": THREE_CALLS}, 2),
        ({"level": 0.0}, 0),
        ({"tool_calls": json.dumps(THREE_CALLS)}, 3),
        ({"tool_calls": []}, 0),
    ],
)
def test_a_records_level_is_its_field_or_else_its_number_of_calls(fields, level):
    assert record_level(Record("", "", "", "", fields)) == level


@pytest.mark.parametrize(
    ("fields", "named"),
    [({}, "level.*tool_calls"), ({"level": "hard"}, "level.*'hard'"), ({"tool_calls": [1]}, r"tool_calls.*\[1\]")],
)
def test_a_record_without_a_usable_level_is_named(fields, named):
    with pytest.raises(InputError, match=f"row 3.*{named}"):
        record_level(Record("row 3", "", "", "", fields))


@pytest.mark.parametrize("name", ["mixture", "unlock"])
def test_a_run_logs_its_curriculum_and_resumes_in_the_middle_of_a_cycle(train, tmp_path, name):
    rows = [row | {"level": 1 + index % 3} for index, row in enumerate(tiny.rows(45))]
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = (
        f"sampler={name}",
        f"data.train_files={path}",
        "trainer.steps=6",
        "trainer.save_every=2",
        "trainer.keep_last=3",
    )
    run = train(*settings, folder="run")
    unbroken_responses = responses(run)
    unbroken_metrics = untimed(run)

    assert series(run, "curriculum/difficulty") == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    for metrics in unbroken_metrics[1:]:
        assert sum(metrics[f"curriculum/draws/{level}"] for level in (1, 2, 3)) == 4
    drawn_records = {where for where, _ in unbroken_responses}
    assert series(run, "curriculum/coverage")[-1] == len(drawn_records) / 45

    for step in (4, 6):
        shutil.rmtree(run.checkpoints.path(step))
    resumed = train(*settings, folder="run")
    assert responses(resumed) == unbroken_responses
    assert untimed(resumed) == unbroken_metrics

    with pytest.raises(InputError, match="sampler.fraction_at_start.*0.25"):
        train(*settings, "sampler.fraction_at_start=0.5", folder="run")
