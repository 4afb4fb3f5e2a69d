"""The rows of the OraRL authors' benchmarks, and a stand-in for their release, with wording of our own."""

import sys
from pathlib import Path

import numpy as np
import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.prompts.records.parsing import make_record
from orarl.tasks import task_of
from orarl.tasks.video.masks import mask_at, mask_track
from orarl.trainer import build
from orarl.workers.segmenter import labelled_frames
from tests.helpers import templates, tiny

FILES = {
    "canonical_data.py": "def adapt_canonical_row(row, root): return {**row, 'options': row.get('choices')}",
    "eval_prompt.py": """
def build_temporal_grounding_prompt(event): return f'when({event})'
def build_spatial_grounding_prompt(expression): return f'where({expression})'
def build_stvg_prompt(query): return f'both({query})'
def build_tracking_prompt(question): return f'follow({question})'
def build_seg_prompt(question, kind): return f'{kind}({question})'
def build_video_qa_mc_prompt(question, options): return f'pick({question}|{options})'
""",
    "eval_vllm.py": """
import sys
sys.path.insert(0, 'theirs')
def vsi_prompt(row): return f"vsi({row['question']})"
def image_prompt(args, row): return f"{args.task}({row['question']})", []
def longvideobench_prompt(row): return f"long({row['options']})", []
""",
    "revsi/eval_revsi_vllm.py": """
def normalise_item(row, number): return {'prompt': f"revsi({row['question']})"}
def build_conversation(item): return [{'role': 'system', 'content': 'Theirs.'}, {}]
""",
}
CHOICE = {"choices": ["A. red", "B. blue"], "answer": "B"}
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


def write_release(folder):
    (folder / "eval" / "task" / "revsi").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / "eval" / "task" / name).write_text(text)


def record(**fields):
    return make_record("row 1", {"problem": "?", **fields}, None, False, Path())


def test_the_users_copy_words_each_task(tmp_path):
    file = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"problem": "a door opens", "answer": "1"} | row for row, _ in ASKED]
    )
    config = load_config([f"data.val_files={file}", f"data.release={tmp_path}"], train=False)
    with pytest.raises(InputError, match="has no eval/task/canonical_data.py"):
        build.read_split(config, "val")
    write_release(tmp_path)
    prompts = templates.Writer(templates.save_files(tmp_path / "model", "qwen3_5_nothink")).prompts
    for found, (_, text) in zip(build.read_split(config, "val"), ASKED, strict=True):
        assert f"{text}<|im_end|>\n<|im_start|>assistant" in prompts.render(found)
    assert "theirs" not in sys.path


def benchmark(rows, replies):
    records = [record(**row) for row in rows]
    return task_of(records[0]).benchmark([f"<answer>{reply}</answer>" for reply in replies], records)


def test_revsi_averages_within_a_stem_and_vsi_pools_its_directions():
    def rows(*kinds):
        return [{"question_type": kind, "answer": "A" if "rel" in kind else 2} for kind in kinds]

    revsi = rows(*["object_counting_single"] * 3, "object_counting_multiple", "object_rel_distance_closest")
    found = benchmark(revsi + rows("room_size_estimation_multiple"), [2, 2, 2, 9, "A", 9])
    assert (found["object_counting"], found["subtype_mean"]) == (0.5, 0.5)
    assert (
        benchmark(rows(*["object_rel_direction_easy"] * 3, "object_rel_direction_hard"), "AAAB")["subtype_mean"] == 0.75
    )
    assert benchmark([{"task": "spatial_intelligence", "answer": "C"}] * 2, "CD")["accuracy"] == 0.5


def test_a_question_type_counts_under_metadata_and_ten_options_have_ten_letters():
    rows = [{"task": "video_qa", "answer": "A", "metadata": {"question_type": kind}} for kind in "xxxy"]
    assert benchmark(rows, "AAAB") == {"accuracy": 0.75, "accuracy_over_types": 0.5}
    assert benchmark([{"task": "video_qa", "answer": "J", "choices": list("0123456789")}], "J")["accuracy"] == 1


def test_a_polygon_stands_for_an_rle_that_has_only_a_size():
    stored = {"segmentation_rle": {"size": [100, 200]}, "segmentation_polygon": [[20, 10, 100, 10, 100, 50, 20, 50]]}
    found = record(task="segmentation", task_payload={"segmentation_output": stored}, images=["a.png"])
    (mask,) = labelled_frames(found)[1]
    assert np.array_equal(np.argwhere(mask)[[0, -1]], [[10, 20], [49, 99]]) and mask.sum() == 3200
    on, off = [[200, 200], [300, 300], [400, 400]], [[900, 900]] * 3
    reply = f'<answer>{{"boxes": [100, 100, 500, 500], "positive_points": {on}, "negative_points": {off}}}</answer>'
    assert task_of(found).score(reply, found)["overall"] == pytest.approx(1)


def test_frames_stand_at_their_times_and_one_with_only_a_size_is_empty():
    frames = {"0": {"size": [2, 2], "counts": [0, 4]}, "60": {"size": [2, 2]}}
    found = record(task="segmentation", segmentation_output={"masks": frames}, videos=["a.mp4"], video_fps=30)
    assert [time for time, _ in mask_track(found.fields)] == [0, 2] and not mask_at(found.fields, 1.5).any()
    assert [mask.sum() for mask in labelled_frames(found)[1]] == [4, 0]


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("00:12 to 00:18", (12, 18)),
        ("1:00:02.5 - 1:01:00", (3602.5, 3660)),
        (["0:12", "1:05"], (12, 65)),
        ('{"time":[12,18]}', (12, 18)),
    ],
)
def test_clock_times(text, span):
    found = record(task="temporal_grounding", answer=text)
    assert task_of(found).truth(found) == task_of(found).parse(text) == span


def test_an_inverted_box_costs_only_itself():
    label = '{"time":[1,2],"boxes":{"1":[0,0,10,10],"2":[0,0,10,10]}}'
    reply = "<answer>" + label.replace('"2":[0,0,10,10]', '"2":[10,0,0,10]') + "</answer>"
    for task, part in (("tracking", "overall"), ("stvg", "siou_strict")):
        scores = task_of(found := record(task=task, answer=label)).score(reply, found)
        assert (scores[part], scores["format"]) == (0.5, 1)
