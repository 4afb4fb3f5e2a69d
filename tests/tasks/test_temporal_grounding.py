"""The task `temporal_grounding` reads a response strictly for its reward, and leniently for all else."""

import random

import pytest

from orarl.tasks import get_task
from tests.helpers.scoring import reward_of, task_record

NAME = "temporal_grounding"
TASK = get_task(NAME)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("<answer>15 to 25</answer>", 1 / 3),
        ("<answer>25 to 15</answer>", 0),
        (" hm <answer>1 to 2</answer></THINK>\n<Answer> 10.0 and 20 </ANSWER>\n", 1),
        ("10 to 20", 0),
        ("So: <answer>10 to 20</answer>", 0),
        ("<answer>10 to 20</answer>.", 0),
        ("<answer>10 to 20</answer><answer>10 to 20</answer>", 0),
        ("<answer>[10, 20]</answer>", 0),
        ("<answer>15 to 15</answer>", 0),
    ],
)
def test_the_reward_needs_the_exact_format(response, expected):
    assert reward_of(NAME, response, [10, 20]) == pytest.approx(expected)


@pytest.mark.parametrize(
    "label",
    [
        [12, 18.5],
        [18.5, 12],
        {"time": [12, 18.5]},
        {"start": "12", "end": 18.5},
        "12-18.5",
        "12 and 18.5",
        "[12, 18.5]",
        "<answer>1 to 2</answer> <answer>12.0 to 18.5</answer>",
        'It is\n```json\n{"time": [12, 18.5]}\n```',
    ],
)
def test_a_label_may_have_many_forms(label):
    assert TASK.oracle(task_record(NAME, label)) == "<answer>12 to 18.5</answer>"


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("00:12 to 00:18", (12, 18)),
        ("1:00:02.5 - 1:01:00", (3602.5, 3660)),
        (["0:12", "1:05"], (12, 65)),
        ('{"time":[12,18]}', (12, 18)),
    ],
)
def test_clock_times_are_read_as_seconds(text, span):
    assert TASK.truth(task_record(NAME, text)) == span
    assert TASK.parse(text) == span


def test_oracles_score_one_at_any_time():
    generator = random.Random(0)
    for _ in range(200):
        start = round(generator.random() * 10 ** generator.randint(0, 7), 2)
        record = task_record(NAME, [start, start + 0.25])
        assert TASK.score(TASK.oracle(record), record)["overall"] == pytest.approx(1)


def test_the_benchmark_rounds_to_whole_seconds():
    metrics = TASK.benchmark(["from 9.8s - 20.2s", "15 to 25", "no"], [task_record(NAME, [10, 20])] * 3)
    assert metrics == pytest.approx({"miou": 4 / 9, "recall@0.3": 2 / 3, "recall@0.5": 1 / 3, "recall@0.7": 1 / 3})
