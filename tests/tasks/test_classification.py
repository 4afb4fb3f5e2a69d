"""The tasks whose response picks one of a few: `classification` and `multiple_choice`."""

from dataclasses import replace

import pytest

import orarl
from orarl.models.text import TextCodec
from orarl.prompts.conversation import build_conversation
from orarl.tasks import get_task, survey
from tests.helpers import tiny
from tests.helpers.reading import read_with_overrides
from tests.helpers.runs import series
from tests.helpers.scoring import task_record


def test_a_plain_csv_needs_only_its_task_and_the_score_rises(train, tmp_path):
    lines = ["Text,Label"]
    lines += [f"cat {word},red" for word in tiny.WORDS]
    lines += [f"dog {word},blue" for word in tiny.WORDS]
    lines += ["cat now now, Red"]
    path = tmp_path / "reviews.csv"
    path.write_text("\n".join(lines))
    run = train(
        f"data.train_files={path}",
        f"data.val_files={path}",
        "data.task=classification",
        "algorithm=sft",
        "trainer.steps=40",
        "actor.lr=3e-3",
    )
    macro_f1 = series(run, "val/macro_f1")
    assert run.settings(["data.fields"]) == {"data.fields": {"classes": ["blue", "red"]}}
    assert macro_f1[0] < 0.2
    assert macro_f1[-1] > 0.9
    assert orarl.generate(run.path / "model", ["dog one", "cat two"]) == ["blue", "red"]


@pytest.mark.parametrize(
    ("classes", "position", "comes_first"),
    [(10, "auto", False), (11, "auto", True), (11, "after", False), (2, "before", True)],
)
def test_a_long_list_of_classes_comes_before_the_text(classes, position, comes_first):
    record = replace(task_record("classification", "c0"), problem="the text")
    record = replace(record, fields={"classes": [f"c{index}" for index in range(classes)]})
    (message,) = build_conversation(record, TextCodec(tiny.make_tokenizer()), instruction_position=position)
    lines = message["content"].splitlines()
    assert lines.index("the text") == int(comes_first)
    assert len(lines) == 2


def test_each_task_surveys_its_own_records():
    records = [
        task_record("classification", "spam"),
        task_record("json", {"a": 1}),
        task_record("classification", "ham"),
    ]
    assert survey(records) == {"classes": ["ham", "spam"], "json_fields": ["a"]}


def test_the_benchmark_reports_macro_f1_and_the_confusions():
    records = [task_record("classification", label, classes=["a", "b", "c"]) for label in "aaabbc"]
    metrics = get_task("classification").benchmark(["A.", "a", "b", "b", "a or b", "b"], records)
    expected = {
        "accuracy": 0.5,
        "macro_f1": (0.8 + 0.4 + 0) / 3,
        "a taken for b": 1 / 6,
        "b taken for no class": 1 / 6,
        "c taken for b": 1 / 6,
    }
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize(
    ("row", "letter"),
    [
        ({"choices": ["x", "y", "z"], "answer": 1}, "B"),
        ({"choices": '["x", "y", "z"]', "label": "2"}, "C"),
        ({"options": ["x", "y"], "answer": "y"}, "B"),
        ({"options": ["10", "20"], "answer": "20"}, "B"),
        ({"choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answerKey": "2"}, "B"),
    ],
)
def test_a_choices_label_becomes_a_letter(tmp_path, row, letter):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "?", **row}])
    (record,) = read_with_overrides(path, "data.task=multiple_choice")
    assert record.task == "multiple_choice"
    assert get_task("multiple_choice").oracle(record) == f"<answer>{letter}</answer>"
