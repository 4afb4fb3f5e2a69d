import json
import random

import numpy as np
import pytest
from pycocotools import mask as coco

from orarl.tasks import find_task, get_task
from orarl.tasks.video.masks import mask_at
from orarl.types import Record

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
BOX, THIRD = [0, 0, 100, 100], [50, 0, 150, 100]
POINTS = [[100, 100], [300, 100], [500, 100]]
HINTS = {"boxes": BOX, "positive_points": POINTS, "negative_points": POINTS}
TUBE = {"time": [0, 4], "boxes": dict.fromkeys("1234", BOX)}
COUNT = {"question_type": "object_counting"}


def record(task, answer, **fields):
    return Record("row", "?", answer, task, fields)


def score(task, response, answer, **fields):
    text = response if isinstance(response, str) else f"<answer>{json.dumps(response)}</answer>"
    return get_task(task).score(text, record(task, answer, **fields))


def rle(mask):
    encoded = coco.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


@pytest.mark.parametrize(
    ("task", "response", "answer", "fields", "expected"),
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
def test_worked_values(task, response, answer, fields, expected):
    assert score(task, response, answer, **fields)["overall"] == pytest.approx(expected, abs=1e-6)


def test_segmentation_against_a_mask():
    mask = np.zeros((100, 200))
    mask[:50, :100] = 1
    video = {"data_type": "video", "fps": 2, "segmentation_output": {"masks": {"0": rle(mask * 0), "8": rle(mask)}}}
    hints = {"boxes": [0, 0, 400, 500], "positive_points": [[9, 9], [510, 9], [530, 9]], "time": 3.5}
    hints["negative_points"] = [[900, 900], [1001, 0], [0, 600]]
    result = score("segmentation", hints, None, **video)
    assert (result["overall"], result["mask_aware_used"]) == pytest.approx((0.796667, 1), abs=1e-6)
    changes = [{"positive_points": hints["negative_points"]}, {"boxes": [0, 0, 10, 10]}, {"time": 0}]
    assert [score("segmentation", hints | change, None, **video)["overall"] for change in changes] == [0.1, 0.2, 0]
    image = {"task_payload": json.dumps({"segmentation_output": {"size": [2, 2], "counts": [0, 2, 2]}})}
    assert mask_at(image, None).tolist() == [[True, False], [True, False]]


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
def test_which_frame_a_time_means(keys, fields, expected):
    masks = {key: rle(np.eye(3)[index : index + 1]) for index, key in enumerate(keys)}
    assert mask_at({"segmentation_output": {"rle": masks}, **fields}, 2.0).argmax() == expected


def test_oracles_are_well_formed_and_score_one():
    generator = random.Random(0)

    def box():
        x, y = (round(generator.uniform(0, 500), generator.choice([0, 2])) for _ in range(2))
        return [x, y, x + 40, y + 70.5]

    for _ in range(30):
        track = {str(second): box() for second in range(1, generator.randint(2, 33))}
        hints = {"boxes": box(), "positive_points": [box()[:2] for _ in range(3)], "negative_points": POINTS}
        for row in [
            record("spatial_grounding", {"bbox_2d": box()}),
            record("tracking", json.dumps({"boxes": track})),
            record("spatial_temporal_grounding", {"time": [1, 32.5], "boxes": track}),
            record("segmentation", hints),
            record("segmentation", hints | {"time": 2.0}),
            record("video_qa", generator.choice(["a", "(H)", "C. a cat", "<answer>D</answer>"])),
            record("spatial_intelligence", round(generator.uniform(0.1, 1e7), 1), **COUNT),
        ]:
            task = get_task(row.task)
            oracle = task.oracle(row)
            assert task.score(oracle, row)["overall"] == pytest.approx(1) and ".0," not in oracle and " " not in oracle
            assert (
                task.score(task.instruct(row).rpartition("as in ")[2][:-1], row)["format"] == 1
            )  # the prompt's example


def test_benchmark_metrics_are_lenient():
    def benchmark(task, *rows):
        return get_task(task).benchmark([row[0] for row in rows], [record(task, row[1], **row[2]) for row in rows])

    assert benchmark("spatial_grounding", (f"It is at {BOX}.", BOX, {}), ("?", BOX, {}))["acc@0.9"] == 0.5
    tracked = benchmark("tracking", (f"So {json.dumps(TUBE)}", TUBE, {}), ("?", {"boxes": {"1": BOX}}, {}))
    assert tracked["ao"] == tracked["recall@0.5"] == 0.8
    assert benchmark("spatial_temporal_grounding", (json.dumps(TUBE | {"time": [0, 2]}), TUBE, {}))["tiou@0.7"] == 0
    kinds = [("B.", "B", {"question_type": "x"})] * 3 + [("a cat", "A", {"question_type": "y"})]
    assert benchmark("video_qa", *kinds) == {"accuracy": 0.75, "accuracy_over_types": 0.5}
    directions = [
        (text, "A", {"question_type": f"object_rel_direction_{level}"})
        for text, level in (("A", "easy"), ("B", "hard"))
    ]
    assert benchmark("spatial_intelligence", ("about 4", 4, COUNT), *directions)["subtype_mean"] == 0.75


def test_aliases():
    names = [
        "RefCOCO",
        "Spatio-Temporal Grounding",
        "SOT",
        "video segmentation",
        "video multiple choice",
        "object_rel_direction_easy",
    ]
    assert [find_task(name) for name in names] == [
        *(
            "spatial_grounding",
            "spatial_temporal_grounding",
            "tracking",
            "segmentation",
            "video_qa",
            "spatial_intelligence",
        )
    ]
