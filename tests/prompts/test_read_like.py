"""Rows that a program passes during a run are read as the rows of a training file were."""

from dataclasses import replace

import pandas as pd
import pytest

from orarl.data.readers.memory import in_memory
from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.prompts.records.reading import read_like, read_records
from tests.helpers.reading import TASK, saved

ROWS = [
    {"Frage": "Which is even?", "choices": ["3", "4"], "answer": 2, "image": "a.png"},
    {"Frage": "Which is odd?", "choices": ["3", "4"], "answer": 1, "image": "b.png"},
]


@pytest.fixture
def data(tmp_path):
    other = saved(tmp_path / "other.jsonl", [{"question": "One?", "answer": "1"}])
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        saved(tmp_path / folder / "rows.jsonl", ROWS)
    source = {
        "path": str(tmp_path / "*" / "rows.jsonl"),
        "task": "multiple_choice",
        "columns": {"prompt": "Frage"},
        "label_kind": "index_from_1",
    }
    return DataConfig(train_files=[str(other), source], task="math", fields={"level": 3})


def without_where(records):
    return [replace(record, where="") for record in records]


@pytest.mark.parametrize("container", [list, pd.DataFrame])
def test_training_rows_give_the_training_records(data, container):
    trained = read_records(data, "train", TASK)[-2:]
    records = read_like(data, container(ROWS), trained[0], "chunk")
    assert without_where(records) == without_where(trained)


@pytest.mark.parametrize("legacy_reading", [False, True])
def test_training_rows_from_memory_give_the_training_records(legacy_reading):
    rows = [{"question": "One?", "answer": "So.\n#### 1"}, {"question": "Two?", "answer": "So.\n#### 2"}]
    data = DataConfig(train_files=[in_memory(rows, "train")], legacy_reading=legacy_reading)
    trained = read_records(data, "train", TASK)
    assert without_where(read_like(data, rows, trained[0], "chunk")) == without_where(trained)


def test_generated_rows_give_the_generated_records():
    trained = read_records(DataConfig(), "train", TASK)[:2]
    records = read_like(DataConfig(), [record.fields for record in trained], trained[0], "chunk")
    assert without_where(records) == without_where(trained)


def test_rows_are_counted_from_one_under_the_given_name(data):
    like = read_records(data, "train", TASK)[-1]
    assert [record.where for record in read_like(data, ROWS, like, "chunk")] == ["chunk row 1", "chunk row 2"]


@pytest.mark.parametrize("row", [{"prompt": "Two?", "answer": "2"}, {"question": "Two?", "output": "2"}])
def test_a_row_in_another_layout_is_refused(data, row):
    like = read_records(data, "train", TASK)[0]
    with pytest.raises(InputError, match="chunk row 2"):
        read_like(data, [like.fields, row], like, "chunk", rewards=TASK)


def test_a_row_needs_no_label_if_no_task_scores_it(data):
    like = read_records(data, "train", TASK)[0]
    (record,) = read_like(data, [{"question": "Two?"}], like, "chunk")
    assert record.answer is None
