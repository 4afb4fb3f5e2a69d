"""No response makes a built-in reward raise an error or take long."""

import random

import pytest

from orarl.tasks import TASKS
from tests.helpers.scoring import task_record

NOISE = [
    "<answer>", "</answer>", "</think>", "1", "9" * 400, ".", " to ", "{", "}", "[", "\\boxed{", "٣", "\n", "İ",
    "null", "NaN", "1e999", '"boxes":', '"time":', "[" * 2000, "-", "true", '"1"', ",",
]  # fmt: skip
LONG_RESPONSE_CHARACTERS = 200_000  # At this length anything quadratic would pass the test's time limit.
POINTS = [[1, 2]] * 3
TUBE = {"time": [1, 2], "boxes": {"1": [0, 0, 9, 9]}}
USUAL_LABEL = "1 to 2"
LABELS = {
    "spatial_grounding": [0, 0, 9, 9],
    "tracking": TUBE,
    "spatial_temporal_grounding": TUBE,
    "segmentation": {"time": 1, "boxes": [0, 0, 9, 9], "positive_points": POINTS, "negative_points": POINTS},
    "video_qa": "A",
    "multiple_choice": "A",
    "json": TUBE,
    "entities": [{"text": "Ada", "type": "person"}, "tag"],
    "sql": "SELECT 1, 2",
    "linear_algebra": 2,
}
# The other tasks are scored in a process with a time limit.
UNLIMITED_TASKS = [name for name, task in TASKS.items() if not task.may_hang]


def usable_record(name, folder):
    database = folder / "empty.db"
    database.touch()
    label = LABELS.get(name, USUAL_LABEL)
    return task_record(name, label, question_type="object_counting", classes=[USUAL_LABEL, "3"], database=str(database))


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.timeout(60)
def test_an_oracle_with_noise_in_it_gets_a_reward_in_range(name, tmp_path):
    task = TASKS[name]
    record = usable_record(name, tmp_path)
    oracle = task.oracle(record)
    min_reward = -0.3 if task.tools else 0
    generator = random.Random(0)
    for _ in range(60 if task.may_hang else 600):
        start = generator.randrange(len(oracle))
        noise = "".join(generator.choices(NOISE, k=generator.randint(0, 3)))
        end = start + generator.choice([1, 3, 99])
        response = oracle[:start] + noise + oracle[end:]
        assert min_reward <= task.score(response, record)["overall"] <= 1
        hash(task.parse(response))


@pytest.mark.parametrize("name", UNLIMITED_TASKS)
@pytest.mark.timeout(60)
def test_a_long_repetition_is_scored_in_linear_time(name, tmp_path):
    task = TASKS[name]
    record = usable_record(name, tmp_path)
    for piece in [*NOISE, " ", "(1,", "```json", "<think>"]:
        repetition = piece * (LONG_RESPONSE_CHARACTERS // len(piece))
        for response in (repetition, f"<answer>{repetition}</answer>"):
            assert task.score(response, record)["overall"] <= 1
            task.parse(response)
