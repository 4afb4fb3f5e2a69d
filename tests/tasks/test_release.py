"""The rows of the OraRL authors' benchmarks, and the wording that a copy of their release gives them."""

import sys
from pathlib import Path

import numpy as np
import pytest

from orarl.errors import InputError
from orarl.prompts.records.row_by_row import make_record
from orarl.tasks import task_of
from orarl.tasks.video.masks import mask_at, mask_track
from orarl.workers.segmenter import labelled_frames
from tests.helpers import templates, tiny
from tests.helpers.reading import read_with_overrides
from tests.helpers.release import write_release

CHOICE = {"choices": ["A. red", "B. blue"], "answer": "B"}
# The columns of a row, and the end of the prompt that the stand-in words for it.
ASKED = [
    ({"problem_type": "temporal grounding"}, "when(a door opens)"),
    ({"problem_type": "spatial grounding"}, "where(a door opens)"),
    ({"problem_type": "stvg"}, "both(a door opens)"),
    ({"problem_type": "tracking"}, "follow(a door opens)"),
    ({"problem_type": "segmentation", "metadata": {"data_type": "video"}}, "video(a door opens)"),
    ({"problem_type": "video_qa_mc", **CHOICE}, "pick(a door opens|A. red\nB. blue)"),
    ({"problem_type": "mc", "benchmark": "LongVideoBench", **CHOICE}, "long(['A. red', 'B. blue'])"),
    ({"problem_type": "object_counting", "eval_task": "vsi"}, "Theirs.<|im_end|>\n<|im_start|>user\nvsi(a door opens)"),
    ({"problem_type": "object_counting_single", "benchmark": "ReVSI"}, "user\nrevsi(a door opens)"),
    ({"problem_type": "mc", "eval_task": "mmsi"}, "mmsi(a door opens)"),
]


def read_row(**fields):
    return make_record("row 1", {"problem": "?", **fields}, None, False, Path())


def benchmark(rows, answers):
    records = [read_row(**row) for row in rows]
    responses = [f"<answer>{answer}</answer>" for answer in answers]
    return task_of(records[0]).benchmark(responses, records)


@pytest.fixture
def annotations(tmp_path):
    rows = [{"problem": "a door opens", "answer": "1"} | columns for columns, _ in ASKED]
    return tiny.write_jsonl(tmp_path / "a.jsonl", rows)


def test_a_folder_without_the_release_is_an_error(annotations, tmp_path):
    with pytest.raises(InputError, match="data.release.*eval/task/canonical_data.py"):
        read_with_overrides(annotations, f"data.release={tmp_path}", split="val")


def test_the_users_copy_words_each_task(annotations, tmp_path):
    write_release(tmp_path)
    records = read_with_overrides(annotations, f"data.release={tmp_path}", split="val")
    prompts = templates.Writer(templates.save_files(tmp_path / "model", "qwen3_5_nothink")).prompts
    for record, (_, wording) in zip(records, ASKED, strict=True):
        assert f"{wording}<|im_end|>\n<|im_start|>assistant" in prompts.render(record)
    assert "theirs" not in sys.path


def test_revsi_averages_the_kinds_of_a_subtype():
    rows = [{"question_type": "object_counting_single", "answer": 2}] * 3
    rows += [
        {"question_type": "object_counting_multiple", "answer": 2},
        {"question_type": "object_rel_distance_closest", "answer": "A"},
        {"question_type": "room_size_estimation_multiple", "answer": 2},
    ]
    metrics = benchmark(rows, [2, 2, 2, 9, "A", 9])
    assert metrics["object_counting"] == 0.5
    assert metrics["subtype_mean"] == 0.5


def test_vsi_bench_pools_its_kinds_of_direction():
    rows = [{"question_type": f"object_rel_direction_{level}", "answer": "A"} for level in ["easy"] * 3 + ["hard"]]
    assert benchmark(rows, "AAAB")["subtype_mean"] == 0.75


def test_a_spatial_question_without_a_subtype_is_a_choice():
    assert benchmark([{"task": "spatial_intelligence", "answer": "C"}] * 2, "CD")["accuracy"] == 0.5


def test_a_question_type_counts_under_metadata():
    rows = [{"task": "video_qa", "answer": "A", "metadata": {"question_type": kind}} for kind in "xxxy"]
    assert benchmark(rows, "AAAB") == {"accuracy": 0.75, "accuracy_over_types": 0.5}


def test_ten_options_have_ten_letters():
    assert benchmark([{"task": "video_qa", "answer": "J", "choices": list("0123456789")}], "J")["accuracy"] == 1


def test_a_polygon_stands_for_an_rle_that_has_only_a_size():
    stored = {"segmentation_rle": {"size": [100, 200]}, "segmentation_polygon": [[20, 10, 100, 10, 100, 50, 20, 50]]}
    record = read_row(task="segmentation", task_payload={"segmentation_output": stored}, images=["a.png"])
    _, (mask,) = labelled_frames(record)
    pixels = np.argwhere(mask).tolist()
    assert pixels[0] == [10, 20]
    assert pixels[-1] == [49, 99]
    assert len(pixels) == 3200

    inside = [[200, 200], [300, 300], [400, 400]]
    outside = [[900, 900]] * 3
    hints = f'{{"boxes": [100, 100, 500, 500], "positive_points": {inside}, "negative_points": {outside}}}'
    assert task_of(record).score(f"<answer>{hints}</answer>", record)["overall"] == pytest.approx(1)


def test_frames_stand_at_their_times_and_one_with_only_a_size_is_empty():
    frames = {"0": {"size": [2, 2], "counts": [0, 4]}, "60": {"size": [2, 2]}}
    record = read_row(task="segmentation", segmentation_output={"masks": frames}, videos=["a.mp4"], video_fps=30)
    _, masks = labelled_frames(record)
    assert [time for time, _ in mask_track(record.fields)] == [0, 2]
    assert not mask_at(record.fields, 1.5).any()
    assert [mask.sum() for mask in masks] == [4, 0]
