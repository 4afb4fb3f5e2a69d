"""The cells of a file reach its records with the meaning that they have in the file."""

import gzip

import datasets
import openpyxl
import pytest

from orarl.errors import InputError
from orarl.trainer.dry_run import describe_run
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny
from tests.helpers.reading import read, read_with_overrides, saved
from tests.helpers.templates import user

TASK = "extractive_qa"


@pytest.mark.parametrize("save_method", ["save_to_disk", "to_parquet"])
def test_json_and_class_columns_give_what_they_mean(tmp_path, save_method):
    features = datasets.Features(
        prompt=datasets.List(datasets.Json()),
        answer=datasets.Json(),
        label=datasets.ClassLabel(names=["negative", "positive"]),
    )
    dataset = datasets.Dataset.from_list([{"prompt": [user("Capital?")], "answer": '"Paris"', "label": 1}], features)
    path = tmp_path / "a.parquet"
    getattr(dataset, save_method)(path)

    (record,) = read(path, task=TASK)
    assert record.problem == [user("Capital?")]
    assert record.answer == "Paris"
    (record,) = read(path, task=TASK, columns={"answer": "label"})
    assert record.answer == "positive"
    assert record.fields["label"] == 1


@pytest.fixture
def data_sets(tmp_path):
    """Give a folder with the same ten rows as a data set of files, and as a saved `Dataset`."""
    rows = [{"prompt": f"q{index}", "answer": "a"} for index in range(10)]
    (tmp_path / "files").mkdir()
    saved(tmp_path / "files" / "train.jsonl", rows)
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    return tmp_path


@pytest.mark.parametrize("name", ["files", "saved"])
def test_a_split_can_be_sliced(data_sets, name):
    def prompts(split):
        return [record.text for record in read_with_overrides(f"hf:{data_sets / name}:{split}", f"data.task={TASK}")]

    assert prompts("train[:2]") == ["q0", "q1"]
    assert prompts("train[90%:]+train[1:2]") == ["q9", "q1"]


def test_a_saved_dataset_without_splits_cannot_serve_for_training_and_validation(data_sets):
    source = f"hf:{data_sets / 'saved'}"
    with pytest.raises(InputError, match="data.train_files.*data.val_files.*saved"):
        read(f"{source}:train[:8]", task=TASK, val_files=[f"{source}:train[5:]"])


def test_a_missing_split_is_refused_with_those_that_exist(data_sets):
    with pytest.raises(InputError, match="splits train"):
        read(f"hf:{data_sets / 'files'}:test[:2]", task=TASK)


def test_nan_is_a_missing_label(tmp_path):
    with pytest.raises(InputError, match="line 1.*data.columns.answer"):
        read(saved(tmp_path / "a.jsonl", [{"prompt": "Q?", "answer": float("nan")}]), task=TASK)


@pytest.fixture
def workbook():
    """Give a workbook with a title above its table, formatted numbers, and a second sheet without data."""
    book = openpyxl.Workbook()
    rows = [["My quiz"], [], ["Question", "Answer"], ["a", 18], ["b", 0.1 + 0.2], ["c", 7], ["d", 0.25], ["e", 5e-5]]
    for row in rows:
        book.active.append(row)
    book.active["B6"].number_format = "000"
    book.active["B7"].number_format = "0%"
    book.create_sheet("Notes").append(["Nothing here"])
    return book


def test_a_workbooks_cells_are_the_text_that_they_show(tmp_path, workbook):
    workbook.save(tmp_path / "a.xlsx")
    answers = [record.answer for record in read(tmp_path / "a.xlsx", task=TASK)]
    assert answers == ["18", "0.3", "007", "25%", "0.00005"]


def test_a_workbook_with_two_sheets_of_data_is_refused(tmp_path, workbook):
    workbook.create_sheet("More").append(["question", "answer"])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="a.xlsx.*Sheet, More"):
        read(tmp_path / "a.xlsx", task=TASK)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'[\n {"prompt": "q", "answer": "a"}\n]', "JSON array"),
        ("a.jsonl", b'{"prompt": {"0": "q"}, "answer": {"0": "a"}}', "pandas"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "q"}\n' * 99)[:-12], "cut short"),
        ("a.jsonl.gz", gzip.compress(b"\n" * 10**6), "100 times"),
        ("a.xlsx", b"prompt,answer", "workbook"),
        ("a.jsonl", b"""{"conversations": "[{'from': 'human', 'value': 'q'}]"}""", "json.dumps"),
    ],
    ids=["array", "columns", "truncated", "bomb", "text", "repr"],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr("orarl.data.limits.PACKED_BYTES", 10**5)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(tmp_path / name, task=TASK)


@pytest.fixture
def file_with_spare_columns(tmp_path):
    return saved(tmp_path / "a.jsonl", [row | {"id": 1, "context": "bird", "response": "no"} for row in tiny.rows()])


def test_the_dry_run_lists_the_columns_that_nothing_reads(base, file_with_spare_columns):
    text = describe_run(load_config([*base, f"data.train_files={file_with_spare_columns}", "trainer.dry_run=true"]))
    assert "Columns that nothing reads: id, response\n" in text
    assert "user bird" in text.replace("<s> ", "")


def test_a_column_that_is_mapped_to_null_is_left_out(file_with_spare_columns):
    records = read_with_overrides(file_with_spare_columns, "+data.columns.context=null")
    assert "context" not in records[0].fields
