"""The rewards, oracles and benchmark metrics of the tasks on images and videos."""

import json
import random

import numpy as np
import pytest

from orarl.tasks import find_task, get_task
from orarl.tasks.video.masks import mask_at
from tests.helpers.scoring import encode_rle, scores_of, task_record

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

BOX = [0, 0, 100, 100]
THIRD = [50, 0, 150, 100]  # Its IoU with BOX is one third.
POINTS = [[100, 100], [300, 100], [500, 100]]
HINTS = {"boxes": BOX, "positive_points": POINTS, "negative_points": POINTS}
TUBE = {"time": [0, 4], "boxes": dict.fromkeys("1234", BOX)}
COUNT = {"question_type": "object_counting"}


def score(task, response, label, **fields):
    """Score a response. One that is not text is first written as JSON in answer tags."""
    text = response if isinstance(response, str) else f"<answer>{json.dumps(response)}</answer>"
    return scores_of(task, text, label, **fields)


@pytest.mark.parametrize(
    ("task", "response", "label", "fields", "expected"),
    [
        ("spatial_grounding", [{"bbox_2d": BOX}], THIRD, {}, 1 / 3),
        ("spatial_grounding", f'```json\n[{{"bbox_2d": {BOX}, "label": ""}}]\n```', "(0,0),(100,100)", {}, 1),
        ("spatial_grounding", str(BOX), BOX, {}, 0),
        ("spatial_grounding", [100, 100, 0, 0], {"bbox": BOX}, {}, 0),
        ("spatial_temporal_grounding", {"time": [0, 2], "boxes": {"1": BOX, "2": BOX, "9": BOX}}, TUBE, {}, 0.5),
        ("spatial_temporal_grounding", TUBE | {"time": [4, 0]}, TUBE, {}, 0),
        (
            "spatial_temporal_grounding",
            {"time": [8.6, 10], "boxes": {"9": BOX}},
            {"time": [8.6, 10], "boxes": [BOX]},
            {},
            1,
        ),
        ("tracking", {"boxes": {"1": BOX, "2": THIRD}}, {"boxes": dict.fromkeys("123", BOX)}, {}, 4 / 9),
        ("tracking", {"boxes": {"1": BOX, "01": BOX}}, TUBE, {}, 0),
        ("tracking", f'<answer>{{"boxes":{{"1":{BOX},"1":{BOX}}}}}</answer>', TUBE, {}, 0),
        ("tracking", {"boxes": {"1": BOX, "2": [1, 2, 3]}}, TUBE, {}, 0),
        (
            "segmentation",
            HINTS | {"boxes": THIRD, "positive_points": [[x, 150] for x, _ in POINTS[::-1]]},
            str(HINTS),
            {},
            0.568299,
        ),
        ("segmentation", HINTS | {"time": 3}, HINTS | {"time": 1}, {}, 0.9 + 0.1 / np.e),
        ("segmentation", HINTS, HINTS | {"time": 1}, {}, 0),
        ("segmentation", HINTS | {"positive_points": POINTS[:2]}, HINTS, {}, 0),
        ("video_qa", "<answer>b</answer>", "B", {}, 1),
        ("video_qa", "B", "B", {}, 0),
        ("video_qa", "<answer>B.</answer>", "B", {}, 0),
        ("spatial_intelligence", 87, "100 chairs", COUNT, 0.8),
        ("spatial_intelligence", 9, 10, COUNT, 0.8),
        ("spatial_intelligence", 0, 0, COUNT, 0),
        ("spatial_intelligence", "<answer>10 m</answer>", 10, COUNT, 0),
        ("spatial_intelligence", "<answer>c</answer>", "Not A but C", {"problem_type": "object_rel_direction_hard"}, 1),
    ],
)
def test_rewards_equal_values_worked_out_by_hand(task, response, label, fields, expected):
    assert score(task, response, label, **fields)["overall"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "component"), [("tracking", "overall"), ("spatial_temporal_grounding", "siou_strict")]
)
def test_an_inverted_box_costs_only_itself(task, component):
    label = {"time": [1, 2], "boxes": {"1": [0, 0, 10, 10], "2": [0, 0, 10, 10]}}
    response = {"time": [1, 2], "boxes": {"1": [0, 0, 10, 10], "2": [10, 0, 0, 10]}}
    scores = score(task, response, json.dumps(label))
    assert scores[component] == 0.5
    assert scores["format"] == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, 0.796667),
        ({"positive_points": [[900, 900], [1001, 0], [0, 600]]}, 0.1),  # No point is on the object.
        ({"boxes": [0, 0, 10, 10]}, 0.2),
        ({"time": 0}, 0),  # The object cannot be seen then.
    ],
)
def test_hints_are_scored_against_the_mask_at_their_time(change, expected):
    mask = np.zeros((100, 200))
    mask[:50, :100] = 1
    masks = {"0": encode_rle(np.zeros_like(mask)), "8": encode_rle(mask)}
    hints = {
        "boxes": [0, 0, 400, 500],
        "positive_points": [[9, 9], [510, 9], [530, 9]],
        "negative_points": [[900, 900], [1001, 0], [0, 600]],
        "time": 3.5,
    }
    scores = score("segmentation", hints | change, None, data_type="video", fps=2, segmentation_output={"masks": masks})
    assert scores["overall"] == pytest.approx(expected, abs=1e-6)
    assert scores["mask_aware_used"] == 1


def test_an_uncompressed_mask_is_read_from_a_json_payload():
    row = {"task_payload": json.dumps({"segmentation_output": {"size": [2, 2], "counts": [0, 2, 2]}})}
    assert mask_at(row, None).tolist() == [[True, False], [True, False]]


@pytest.mark.parametrize(
    ("keys", "fields", "expected"),
    [
        ("059", {}, 0),
        ("059", {"metadata": {"fps": 4}}, 2),
        ("abc", {"fps": 9}, 2),
        ("abc", {"duration": 4}, 1),
        ("abc", {}, 0),
    ],
)
def test_the_frame_rate_or_the_duration_says_which_frame_a_time_means(keys, fields, expected):
    # The mask of each frame is one pixel, whose position is that frame's index.
    masks = {key: encode_rle(np.eye(3)[index : index + 1]) for index, key in enumerate(keys)}
    assert mask_at({"segmentation_output": {"rle": masks}, **fields}, 2.0).argmax() == expected


def random_box(generator):
    x = round(generator.uniform(0, 500), generator.choice([0, 2]))
    y = round(generator.uniform(0, 500), generator.choice([0, 2]))
    return [x, y, x + 40, y + 70.5]


def random_records(generator):
    track = {str(second): random_box(generator) for second in range(1, generator.randint(2, 33))}
    hints = {
        "boxes": random_box(generator),
        "positive_points": [random_box(generator)[:2] for _ in range(3)],
        "negative_points": POINTS,
    }
    return [
        task_record("spatial_grounding", {"bbox_2d": random_box(generator)}),
        task_record("tracking", json.dumps({"boxes": track})),
        task_record("spatial_temporal_grounding", {"time": [1, 32.5], "boxes": track}),
        task_record("segmentation", hints),
        task_record("segmentation", hints | {"time": 2.0}),
        task_record("video_qa", generator.choice(["a", "(H)", "C. a cat", "<answer>D</answer>"])),
        task_record("spatial_intelligence", round(generator.uniform(0.1, 1e7), 1), **COUNT),
    ]


def test_oracles_are_compact_and_score_one():
    generator = random.Random(0)
    for _ in range(30):
        for record in random_records(generator):
            task = get_task(record.task)
            oracle = task.oracle(record)
            assert task.score(oracle, record)["overall"] == pytest.approx(1)
            assert ".0," not in oracle
            assert " " not in oracle


def test_the_example_in_each_instruction_has_the_right_format():
    for record in random_records(random.Random(0)):
        task = get_task(record.task)
        example = task.instruct(record).rpartition("as in ")[2].removesuffix(".")
        assert task.score(example, record)["format"] == 1


def test_the_benchmark_finds_a_box_among_words():
    records = [task_record("spatial_grounding", BOX)] * 2
    assert get_task("spatial_grounding").benchmark([f"It is at {BOX}.", "?"], records)["acc@0.9"] == 0.5


def test_the_tracking_benchmark_pools_the_frames_of_all_clips():
    records = [task_record("tracking", TUBE), task_record("tracking", {"boxes": {"1": BOX}})]
    metrics = get_task("tracking").benchmark([f"So {json.dumps(TUBE)}", "?"], records)
    assert metrics["ao"] == 0.8
    assert metrics["recall@0.5"] == 0.8


def test_the_benchmark_reads_a_tube_without_answer_tags():
    response = json.dumps(TUBE | {"time": [0, 2]})
    record = task_record("spatial_temporal_grounding", TUBE)
    metrics = get_task(record.task).benchmark([response], [record])
    assert metrics["tiou@0.5"] == 1
    assert metrics["tiou@0.7"] == 0


def test_the_benchmark_takes_a_capital_letter_and_not_the_word_a():
    records = [task_record("video_qa", "B", question_type="x")] * 3 + [task_record("video_qa", "A", question_type="y")]
    metrics = get_task("video_qa").benchmark(["B.", "B.", "B.", "a cat"], records)
    assert metrics == {"accuracy": 0.75, "accuracy_over_types": 0.5}


def test_the_benchmark_finds_a_number_among_words():
    records = [
        task_record("spatial_intelligence", 4, **COUNT),
        task_record("spatial_intelligence", "A", question_type="object_rel_direction_easy"),
        task_record("spatial_intelligence", "A", question_type="object_rel_direction_hard"),
    ]
    assert get_task("spatial_intelligence").benchmark(["about 4", "A", "B"], records)["subtype_mean"] == 0.75


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("RefCOCO", "spatial_grounding"),
        ("Spatio-Temporal Grounding", "spatial_temporal_grounding"),
        ("SOT", "tracking"),
        ("video segmentation", "segmentation"),
        ("video multiple choice", "video_qa"),
        ("object_rel_direction_easy", "spatial_intelligence"),
    ],
)
def test_a_task_is_found_by_an_alias_in_any_spelling(alias, name):
    assert find_task(alias) == name
