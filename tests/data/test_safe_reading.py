"""Reading never takes in what is held out or private, never skips data in silence, and keeps to its limits."""

import json
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.data import limits
from orarl.data.readers.parquet import parquet_rows
from orarl.errors import InputError
from tests.helpers.reading import read_with_overrides
from tests.helpers.tiny import write_jsonl

ROW = {"prompt": "?", "answer": "A"}


def read(source, *overrides, split="train"):
    return read_with_overrides(source, "data.task=video_qa", *overrides, split=split)


def test_the_task_setting_overrides_a_loose_column_and_not_a_clear_one(tmp_path):
    columns_and_tasks = [
        ({"question_type": "Temporal"}, "video_qa"),
        ({"question_type": "Spatial Reasoning"}, "video_qa"),
        ({"question_type": "Tracking"}, "video_qa"),
        ({"question_type": "Action"}, "video_qa"),
        ({"problem_type": "Temporal"}, "video_qa"),
        ({"task_name": "spatial"}, "video_qa"),
        ({"task": "refcoco"}, "spatial_grounding"),
        ({"problem_type": "Temporal Grounding"}, "temporal_grounding"),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [ROW | column for column, _ in columns_and_tasks])
    assert [record.task for record in read(path)] == [task for _, task in columns_and_tasks]


@pytest.fixture
def saved_dataset(tmp_path):
    datasets.Dataset.from_list([ROW]).save_to_disk(tmp_path / "ds")
    return tmp_path / "ds"


@pytest.mark.parametrize(("train", "val"), [("hf:{}:train", "hf:{}:test"), ("{}", "hf:{}/../ds")])
def test_one_saved_dataset_cannot_be_both_splits(saved_dataset, train, val):
    with pytest.raises(InputError, match="data.train_files.*data.val_files.*/ds"):
        read(train.format(saved_dataset), f"data.val_files='{val.format(saved_dataset)}'")


def test_one_saved_dataset_has_only_a_train_split(saved_dataset):
    assert len(read(f"hf:{saved_dataset}:train")) == 1
    with pytest.raises(InputError, match="data.val_files=hf:.*/ds:test.*train_test_split"):
        read(f"hf:{saved_dataset}:test", split="val")


@pytest.fixture
def folder(tmp_path):
    """Return a folder of one data file. The words `test` and `val` occur in its path, and do not hold it out."""
    folder = tmp_path / "test" / "data"
    folder.mkdir(parents=True)
    write_jsonl(folder / "latest_interval.jsonl", [ROW])
    return folder


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_folder_or_a_glob_leaves_out_the_canary_and_media(folder, pattern):
    write_jsonl(folder / "train.canary.jsonl", [ROW])
    (folder / "clips").mkdir()
    (folder / "clips" / "a.mp4.gz").touch()
    assert len(read(folder / pattern)) == 1


def test_a_canary_that_is_named_by_itself_is_read(folder):
    assert len(read(write_jsonl(folder / "train.canary.jsonl", [ROW]))) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("test.jsonl", "held out"),
        ("qa_val2.csv", "held out"),
        ("more.jsonl.zst", r"\.parquet"),  # the message lists the formats that we read
        ("More.XLS", r"\.parquet"),
        ("part/deep/more.jsonl", "subfolder"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_data_file_that_a_folder_or_a_glob_would_not_train_on_is_named(folder, name, reason, pattern):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / name, [ROW])
    with pytest.raises(InputError, match=f"data.train_files=.*/{name}.*{reason}"):
        read(folder / pattern)


def test_a_glob_that_asks_for_test_files_gets_them(folder):
    write_jsonl(folder / "test-1.jsonl", [ROW])
    assert len(read(folder / "test-*.jsonl")) == 1


@pytest.mark.parametrize("spelling", ["test/data/../data/other.jsonl", "link.jsonl"])
def test_the_validation_file_is_recognised_however_it_is_spelled(folder, tmp_path, spelling):
    validation_file = write_jsonl(folder / "other.jsonl", [ROW])
    (tmp_path / "link.jsonl").symlink_to(validation_file)
    with pytest.raises(InputError, match="data.train_files=.*other.jsonl.*validation"):
        read(folder, f"data.val_files='{tmp_path}/{spelling}'")


def save_dataset_that_points_outside(tmp_path, image_path):
    """Save a data set whose second row names an image beside its folder, also as `rows.jsonl`. Return the folder."""
    rows = [ROW | {"image": "inside.png"}, ROW | {"image": image_path.format(tmp_path)}]
    folder = tmp_path / "ds"
    datasets.Dataset.from_list(rows).save_to_disk(folder)
    write_jsonl(folder / "rows.jsonl", rows)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    return folder


@pytest.mark.parametrize("image_path", ["../private.png", "{}/private.png", "link.png"])
def test_a_hub_data_set_reads_no_media_outside_its_folder(tmp_path, image_path):
    folder = save_dataset_that_points_outside(tmp_path, image_path)
    with pytest.raises(InputError, match=r"row 2.*\.png.*data.media_root"):
        read(f"hf:{folder}")


@pytest.mark.parametrize("image_path", ["../private.png", "{}/private.png", "link.png"])
def test_a_file_reads_media_outside_its_folder_unless_it_was_downloaded_from_the_hub(tmp_path, image_path):
    folder = save_dataset_that_points_outside(tmp_path, image_path)
    assert len(read(folder / "rows.jsonl")) == 2

    (folder / ".cache" / "huggingface" / "download").mkdir(parents=True)  # as `hf download --local-dir` leaves it
    with pytest.raises(InputError, match=r"line 2.*\.png.*data.media_root"):
        read(folder / "rows.jsonl")


@pytest.mark.parametrize("image_path", ["{}/private.png", "link.png"])
def test_a_hub_data_set_may_read_media_under_the_media_root(tmp_path, image_path):
    folder = save_dataset_that_points_outside(tmp_path, image_path)
    assert len(read(f"hf:{folder}", f"data.media_root={tmp_path}")) == 2


@pytest.mark.parametrize("layout", ["column", "in one list", "in structs", "many groups"])
def test_parquet_that_repeats_one_text_is_refused_without_being_unpacked(tmp_path, layout):
    num_copies = 9000
    column = pa.DictionaryArray.from_arrays(np.zeros(num_copies, dtype=np.int32), ["x" * 900_000])
    if layout == "in one list":
        column = pa.ListArray.from_arrays([0, num_copies], column)
    elif layout == "in structs":
        column = pa.StructArray.from_arrays([column], ["text"])
    group_size = 1000 if layout == "many groups" else None
    pq.write_table(pa.table({"prompt": column}), tmp_path / "a.parquet", store_schema=False, row_group_size=group_size)

    pool = pa.default_memory_pool()
    allocated_before = pool.total_bytes_allocated()
    with pytest.raises(InputError, match="a.parquet.*8,000,000,000"):
        read(tmp_path / "a.parquet")
    assert pool.total_bytes_allocated() - allocated_before < 2e8


def test_parquet_that_stores_only_differences_is_measured_too(tmp_path, monkeypatch):
    table = pa.table({"prompt": ["x" * 1000] * 1000})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    monkeypatch.setattr(limits, "ROW_GROUP_BYTES", 500_000)
    with pytest.raises(InputError, match="a.parquet.*500,000"):
        read(tmp_path / "a.parquet")


def test_only_the_chosen_rows_of_parquet_become_objects(tmp_path):
    rows = [{"image": np.random.default_rng(number).bytes(10_000), "n": number} for number in range(1, 2001)]
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=700)
    chosen = {1, 700, 2000}

    tracemalloc.start()
    found = dict(parquet_rows(path, only=chosen))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert found == {f"{path} row {number}": rows[number - 1] for number in chosen}
    assert peak_bytes < 300_000


@pytest.mark.parametrize("answer", [["x" * 4_000_001], {"text": ["x" * 3_000_000] * 2}])
def test_the_text_limit_holds_inside_lists_and_objects(tmp_path, answer):
    with pytest.raises(InputError, match="line 1.*answer.*4,000,000"):
        read(write_jsonl(tmp_path / "a.jsonl", [ROW | {"answer": answer}]))


@pytest.mark.parametrize(
    ("limit", "name"),
    [
        ("ROW_CHARACTERS", "a.jsonl"),
        ("ROW_CHARACTERS", "a.csv"),
        ("TEXT_CHARACTERS", "a.parquet"),
        ("JSON_FILE_BYTES", "a.json"),
        ("ROW_GROUP_BYTES", "a.parquet"),
        ("NESTING", "a.json"),
    ],
)
def test_a_file_over_a_limit_is_named_with_that_limit(tmp_path, monkeypatch, limit, name):
    row = {"prompt": "x" * 60, "answer": "a"}
    deep_list = json.loads("[" * 60 + "]" * 60)
    write_jsonl(tmp_path / "a.jsonl", [row])
    write_jsonl(tmp_path / "a.json", [row | {"deep": deep_list}])
    (tmp_path / "a.csv").write_text(f"prompt,answer\n{row['prompt']},a")
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert len(read(tmp_path / name)) == 1

    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(InputError, match=rf"/{name}.*\b50\b"):
        read(tmp_path / name)
