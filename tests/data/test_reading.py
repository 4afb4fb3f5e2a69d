"""Every file format gives the records that were written, and a malformed file or row is named."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.data.generated import timelines
from orarl.errors import InputError
from tests.helpers.reading import read_with_overrides
from tests.helpers.tiny import write_jsonl

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where?", "name": "é"}]
ROWS = [{"prompt": CHAT, "answer": "é", "task": "extractive_qa"}, {"prompt": CHAT[:1] + CHAT, "answer": "007"}]
WINDOWS_LINES = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def read_qa(path, *overrides):
    return read_with_overrides(path, "data.task=extractive_qa", *overrides)


def test_values_stay_as_written(tmp_path):
    rows = [
        {"problem": "a", "answer": 7},
        {"problem": "b", "answer": "1/2"},
        {"problem": "c", "answer": 0, "late": [1]},
    ]
    records = read_qa(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert [record.fields for record in records] == rows
    assert [record.answer for record in records] == [7, "1/2", 0]


@pytest.mark.parametrize("name", ["rows.parquet", "list.json", "wrapped.JSON", "windows é.jsonl"])
def test_every_format_gives_the_same_records(tmp_path, name):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    (tmp_path / "list.json").write_text(json.dumps(ROWS, indent=2))
    (tmp_path / "wrapped.JSON").write_text(json.dumps({"version": 1, "samples": ROWS}))
    (tmp_path / "windows é.jsonl").write_bytes(WINDOWS_LINES.encode("utf-8-sig"))
    assert [record.fields for record in read_qa(tmp_path / name)] == ROWS


def test_json_lines_in_utf_16_are_read_once_the_encoding_is_named(tmp_path):
    path = tmp_path / "wide.jsonl"
    path.write_bytes(WINDOWS_LINES.encode("utf-16"))
    with pytest.raises(InputError, match="wide.jsonl.*data.encoding=utf-16"):
        read_qa(path)
    assert read_qa(path, "data.encoding=utf-16")[0].answer == "é"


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
def test_a_field_is_found_under_its_aliases(tmp_path, row, problem, answer, task):
    (tmp_path / "one.json").write_text(json.dumps(row))
    (record,) = read_qa(tmp_path / "one.json")
    assert record.problem == problem
    assert record.answer == answer
    assert record.task == task


@pytest.mark.parametrize(
    ("line", "named"),
    [
        pytest.param('{"prompt": "p", "answer": 1,}', "JSON.*1,}", id="not JSON"),
        pytest.param("[1]", r"\[1\]", id="not an object"),
        pytest.param("[" * 100000, r"\b100\b", id="too deep"),
        pytest.param('{"text": "p"}', r"prompt.*\['text'\]", id="no prompt"),
        pytest.param('{"prompt": "p"}', "answer", id="no answer"),
        pytest.param('{"prompt": " ", "answer": 1}', "prompt.*' '", id="blank prompt"),
        pytest.param('{"prompt": ["p"], "answer": 1}', "'p'", id="not a message"),
        pytest.param('{"prompt": [], "answer": 1}', "user", id="no user turn"),
        pytest.param('{"prompt": "p", "answer": 1}', "data.task", id="no task"),
        pytest.param('{"prompt": "p", "answer": 1, "task": "extractiv_qa"}', r"extractive_qa\?", id="mistyped task"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, line, named):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "p", "answer": 1, "task": "math"}\n' + line)
    with pytest.raises(InputError, match=f"rows.jsonl line 2.*{named}"):
        read_with_overrides(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        pytest.param("a.jsonl", "\n", "rows", id="empty"),
        pytest.param("a.parquet", "x", "Parquet", id="damaged"),
        pytest.param("a.xml", "", r"\.jsonl", id="unknown format"),
        pytest.param("a.json", "{}\n{}", r"\.jsonl", id="wrong suffix"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, named):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"/{name}.*{named}"):
        read_with_overrides(tmp_path / name)


def timeline_rows():
    return [*timelines.rows("train"), *timelines.rows("val")]


def split_prompt(row):
    """Return a generated row's timeline, and the event that it asks for."""
    timeline, _, question = row["prompt"][0]["content"].partition("\nWhen: ")
    return timeline, question.partition("?")[0]


def test_no_generated_timeline_comes_twice_in_or_across_splits():
    rows = timeline_rows()
    assert len({split_prompt(row)[0] for row in rows}) == len(rows)


def test_the_answer_to_a_generated_timeline_is_one_of_its_lines():
    for row in timeline_rows():
        timeline, event = split_prompt(row)
        start, end = row["answer"]
        assert f"{start}-{end}s: {event}" in timeline.splitlines()
