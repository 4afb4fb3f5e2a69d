"""Files are read as people save them, and so are folders, globs and Hugging Face data sets."""

import json

import datasets
import pytest
from PIL import Image

from orarl.errors import InputError
from tests.helpers.reading import read_with_overrides
from tests.helpers.tiny import write_jsonl

ROWS = [{"prompt": 'Who, "exactly"?\nÉ; x', "answer": "007"}, {"prompt": "Half", "answer": "1/2"}]


def table_text(delimiter):
    """Return `ROWS` as a table with this delimiter."""
    return f'prompt{delimiter}answer\n"Who, ""exactly""?\nÉ; x"{delimiter}007\nHalf{delimiter}1/2\n'


CSV = table_text(",")
SAVED_FILES = {
    "clean.csv": CSV,
    "données é.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": table_text(";"),
    "excel.csv": "sep=;\n" + table_text(";"),
    "title.csv": "Questions, 2026\n\n" + table_text(";"),
    "title word.csv": "Answer,,\n,,\n" + CSV,
    "blanks.csv": "\n" + CSV.replace("Half", ",\n\n \nHalf") + ",,,\n",
    "names.csv": CSV.replace("prompt,answer", " Prompt ,ANSWER\xa0,,"),
    "typed.csv": CSV.replace(",answer", ", answer").replace(",1/2", ", 1/2"),
    "joined.csv": CSV.replace("Half", "prompt,answer\nHalf"),
    "tabs.tsv": table_text("\t"),
    "names.jsonl": "\n".join(json.dumps({"Prompt ": row["prompt"], "Ground Truth": row["answer"]}) for row in ROWS),
}


def read(source, *overrides, split="train"):
    return read_with_overrides(source, "data.task=extractive_qa", *overrides, split=split)


def read_as_rows(source, *overrides, split="train"):
    return [{"prompt": record.problem, "answer": record.answer} for record in read(source, *overrides, split=split)]


@pytest.mark.parametrize("name", SAVED_FILES)
def test_an_untidy_file_gives_the_rows_of_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED_FILES[name].encode())
    assert read_as_rows(tmp_path / name) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_must_be_named_and_is_not_guessed(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(CSV.encode(encoding))
    with pytest.raises(InputError, match="a.csv.*utf-8.*data.encoding="):
        read(tmp_path / "a.csv")
    assert read_as_rows(tmp_path / "a.csv", f"data.encoding={encoding}") == ROWS


@pytest.mark.parametrize(
    ("text", "named"),
    [
        pytest.param("Text,Label\na,b", "Text.*Label.*data.columns.prompt", id="no prompt column"),
        pytest.param("Frage,Antwort\na,b", "Frage,Antwort.*data.columns.prompt=", id="no known name"),
        pytest.param("prompt,answer\nOne, two,3", "line 2.*'3'", id="extra cell"),
        pytest.param('prompt,answer\na,b\n"open,c\nd,e', "line 3.*quotes", id="open quote"),
        pytest.param("prompt,answer,Answer\na,b,c", "line 1.*'answer'.*'Answer'", id="one field twice"),
        pytest.param('prompt,answer\n"two\nlines",b\nc,', "line 4.*answer", id="blank answer"),
        pytest.param('prompt,answer,options\na,b,"[x, y]"', r"line 2.*options.*\[x, y\]", id="not JSON"),
        pytest.param("prompt,answer\n", "rows", id="only a header"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, named):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=f"a.csv.*{named}"):
        read(tmp_path / "a.csv")


def test_only_structured_columns_are_parsed_and_unknown_ones_keep_their_spelling(tmp_path):
    (tmp_path / "a.csv").write_text('Question,answer,options,userId\nq,"[1, 2]","[""A. x""]",01')
    (record,) = read(tmp_path / "a.csv")
    assert record.fields == {"question": "q", "answer": "[1, 2]", "options": ["A. x"], "userId": "01"}


def test_mapped_columns_win_over_our_names(tmp_path):
    (tmp_path / "a.csv").write_text("Frage;Lösung;question;answer\nq;007;no;no")
    rows = read_as_rows(tmp_path / "a.csv", "++data.columns.prompt=frage", "++data.columns.answer='Lösung'")
    assert rows == [{"prompt": "q", "answer": "007"}]


def test_a_mapped_column_that_the_file_lacks_is_named(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    with pytest.raises(InputError, match="data.columns.level=Stufe.*a.csv"):
        read(tmp_path / "a.csv", "++data.columns.level=Stufe")


@pytest.fixture
def folder(tmp_path):
    """Return a folder whose name looks like a glob, with `ROWS` in two files, among files that are not data."""
    folder = tmp_path / "[data]"
    folder.mkdir()
    write_jsonl(folder / "b.jsonl", ROWS[1:])
    (folder / "a.json").write_text(json.dumps(ROWS[:1]))
    for ignored in ("README.md", "._b.jsonl", "b.manifest.json"):
        (folder / ignored).write_text("x")
    return folder


def test_a_folder_is_read_in_name_order(folder):
    assert read_as_rows(folder) == ROWS


def test_a_glob_is_read_in_name_order(folder):
    assert read_as_rows(folder.parent / "**" / "*.json*") == ROWS


def test_a_glob_that_matches_nothing_is_named(folder):
    with pytest.raises(InputError, match=r"data.train_files=.*\*\.csv.*\.jsonl"):
        read(folder.parent / "*.csv")


def test_a_folder_that_includes_the_validation_file_is_refused(folder):
    with pytest.raises(InputError, match="data.train_files=.*b.jsonl.*validation"):
        read(folder, f"data.val_files='{folder / 'b.jsonl'}'")


@pytest.fixture
def dataset_folder(tmp_path, monkeypatch):
    """Return a data set with an image in each row. Its split `train` is `ROWS`, and `test` is the last of them."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    image = (tmp_path / "a.png").read_bytes()
    folder = tmp_path / "set"
    folder.mkdir()
    for split, rows in (("train", ROWS), ("test", ROWS[1:])):
        dataset = datasets.Dataset.from_list([row | {"image": image} for row in rows])
        dataset.cast_column("image", datasets.Image()).to_parquet(folder / f"{split}.parquet")
    return folder


def test_a_data_set_gives_its_train_split_with_images_as_bytes(dataset_folder):
    source = f"hf:{dataset_folder}"
    assert read_as_rows(source) == ROWS
    assert read(source)[0].media[0].source.startswith(b"\x89PNG")


def test_one_data_set_serves_for_training_and_for_validation(dataset_folder):
    source = f"hf:{dataset_folder}"
    assert read_as_rows(source, f"data.val_files='{source}'") == ROWS
    assert read_as_rows(source, split="val") == ROWS[1:]


def test_a_data_sets_config_and_split_can_be_named(dataset_folder):
    assert read_as_rows(f"hf:{dataset_folder}:default:test") == ROWS[1:]
    with pytest.raises(InputError, match="data.train_files=.*:dev.*train, test"):
        read(f"hf:{dataset_folder}:dev")


def test_a_data_set_that_was_saved_to_disk_needs_no_prefix(dataset_folder, tmp_path):
    datasets.load_dataset(str(dataset_folder)).save_to_disk(tmp_path / "saved")
    assert read_as_rows(tmp_path / "saved") == ROWS
