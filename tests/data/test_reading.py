import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.data.bag import ShuffleBag
from orarl.data.generated import timelines as generator
from orarl.errors import InputError
from tests.helpers.reading import read_with_overrides as read  # TEMPORARY
from tests.helpers.tiny import write_jsonl

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?", "name": "é"}]


def test_values_stay_as_written(tmp_path):
    rows = [
        {"problem": "a", "answer": 7},
        {"problem": "b", "answer": "1/2"},
        {"problem": "c", "answer": 0, "late": [1]},
    ]
    records = read(write_jsonl(tmp_path / "rows.jsonl", rows), "data.task=extractive_qa")
    assert [record.fields for record in records] == rows
    assert [record.answer for record in records] == [7, "1/2", 0]


def test_every_format_gives_the_same_records(tmp_path):
    rows = [{"prompt": CHAT, "answer": "é", "task": "extractive_qa"}, {"prompt": CHAT[:1] + CHAT, "answer": "007"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "list.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "wrapped.JSON").write_text(json.dumps({"version": 1, "samples": rows}))
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "windows é.jsonl").write_bytes(lines.encode("utf-8-sig"))
    for path in tmp_path.iterdir():
        assert [record.fields for record in read(path, "data.task=extractive_qa")] == rows
    (tmp_path / "wide.jsonl").write_bytes(lines.encode("utf-16"))
    with pytest.raises(InputError, match="data.encoding=utf-16"):
        read(tmp_path / "wide.jsonl")
    assert read(tmp_path / "wide.jsonl", "data.encoding=utf-16", "data.task=math")[0].answer == "é"


@pytest.mark.parametrize(
    ("row", "problem", "answer", "task"),
    [
        ({"problem": None, "question": "q", "prompt": "p", "answer": None, "solution": "s"}, "q", "s", "extractive_qa"),
        (
            {"prompt": "p", "oracle_labels": [1, 2], "problem_type": "Moment-Retrieval"},
            "p",
            [1, 2],
            "temporal_grounding",
        ),
        ({"messages": [*CHAT, {"role": "assistant", "content": "Here"}]}, CHAT, "Here", "extractive_qa"),
        ({"prompt": "p", "ground_truth": "1", "task": "other", "task_name": "MATH"}, "p", "1", "math"),
    ],
)
def test_aliases(tmp_path, row, problem, answer, task):
    (tmp_path / "one.json").write_text(json.dumps(row))
    (record,) = read(tmp_path / "one.json", "data.task=extractive_qa")
    assert (record.problem, record.answer, record.task) == (problem, answer, task)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "p", "answer": 1,}', "line 2: not valid JSON"),
        ("[1]", r"line 2: \[1\] is not a row"),
        ("[" * 100000, "line 2 is nested past the limit of 100"),
        ('{"text": "p"}', r"line 2 has no prompt, only \['text'\]"),
        ('{"prompt": "p"}', "line 2 has no answer"),
        ('{"prompt": " ", "answer": 1}', "line 2: the prompt is ' '"),
        ('{"prompt": ["p"], "answer": 1}', "line 2: 'p' is not a message"),
        ('{"prompt": [], "answer": 1}', "line 2: the messages have no user turn"),
        ('{"prompt": "p", "answer": 1}', "line 2 names no task. Set data.task"),
        ('{"prompt": "p", "answer": 1, "task": "extractiv_qa"}', "Did you mean extractive_qa"),
    ],
    ids=range(10),
)
def test_a_malformed_row_is_named(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "p", "answer": 1, "task": "math"}\n' + line)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "\n", "no rows"),
        ("a.parquet", "x", "not a readable"),
        ("a.xml", "", "format"),
        ("a.json", "{}\n{}", "jsonl"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_the_bag_repeats_nothing_within_a_cycle_and_resumes():
    bag = ShuffleBag([range(10)], seed=0)
    drawn = [index for _ in range(5) for index in bag.draw(4)]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10)) and drawn[:10] != drawn[10:]
    bag.draw(3)
    copy = ShuffleBag([range(10)], seed=1)
    copy.load_state_dict(json.loads(json.dumps(bag.state_dict())))
    assert copy.draw(25) == bag.draw(25)
    assert ShuffleBag([range(3)], seed=0, shuffle=False).draw(5) == [0, 1, 2, 0, 1]
    assert bag.draw(0) == bag.draw(-1) == []
    with pytest.raises(ValueError, match="empty pool"):
        ShuffleBag([], seed=0).draw(1)


def test_validation_timelines_are_unseen_and_answers_are_in_them():
    train, val = (list(generator.rows(split)) for split in ("train", "val"))
    timelines = [row["prompt"][0]["content"].partition("\nWhen: ") for row in train + val]
    assert len({timeline for timeline, _, _ in timelines}) == len(train) + len(val)
    for row, (timeline, _, question) in zip(train + val, timelines, strict=True):
        assert "{}-{}s: {}".format(*row["answer"], question.partition("?")[0]) in timeline.splitlines()
