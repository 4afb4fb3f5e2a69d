"""Spreadsheets and other tables give what their cells show, or a message that names the cause."""

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl.errors import InputError
from tests.helpers.reading import OWN_REWARD, oracles, prompts_to_predict, read, saved


def make_workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read_workbook(book, tmp_path, **settings):
    book.save(tmp_path / "a.xlsx")
    return read(tmp_path / "a.xlsx", OWN_REWARD, **settings)


@pytest.mark.parametrize(
    "text",
    [
        "Id,Body,Type\n1,Hello,remark\n2,Why?,question\n3,Bye,remark\n",
        ",Body,Type\n0,Hello,remark\n\n1,Why?,question\n",
        "Id\tBody\n1\tone, question, two, three\n",
        "Body\nHello\nquestion\nBye\n",
    ],
)
def test_a_row_that_holds_one_of_our_names_is_not_the_header(tmp_path, text):
    with pytest.raises(InputError, match="data.columns.prompt"):
        prompts_to_predict(saved(tmp_path / "a.csv", text))


@pytest.mark.parametrize(
    "text",
    [
        "Export of 2026\nId,Text\n1,Great\n2,question\n",
        "Exported by,Al\n\nText,Label\nGreat,\nquestion,\n",
        "My texts\n\nText\nGreat\nquestion\n",
        "\ufeffId;Text\r\n1;Great\r\n;\r\n2;question\r\n",
    ],
)
def test_a_file_to_predict_gives_the_same_prompts_under_a_title(tmp_path, text):
    path = saved(tmp_path / "a.csv", text)
    assert prompts_to_predict(path, task="classification") == ["Great", "question"]


@pytest.mark.parametrize("label", ["good.", "GOOD", " good ", "'good'"])
def test_a_label_that_was_typed_otherwise_once_is_the_same_class(tmp_path, label):
    path = saved(tmp_path / "a.csv", f"text,label\na,{label}\nb,good\nc,poor\n")
    assert oracles(read(path, task="classification")) == ["good", "good", "poor"]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [(12, '0"%"', "12%"), (12, "0\\%", "12%"), (0.12, "0%", "12%"), (12, "0_%", "12")],
)
def test_a_number_format_never_gives_another_number(tmp_path, value, number_format, text):
    book = make_workbook(["question", "answer"], ["How much?", value])
    book.active["B2"].number_format = number_format
    assert read_workbook(book, tmp_path)[0].answer == text


def test_an_error_cell_is_blank(tmp_path):
    book = make_workbook(["question", "answer"], ["Who?", "#N/A"])
    assert read_workbook(book, tmp_path)[0].answer is None


def test_a_stored_carriage_return_is_a_line_break(tmp_path):
    book = make_workbook(["question"], ["One_x000D_\nTwo"])
    assert read_workbook(book, tmp_path)[0].problem == "One\nTwo"


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = make_workbook(["question", "context"], ["Who?", "Al ran."], ["What?"], ["Why?"])
    book.active.merge_cells("B2:B3")
    assert [record.fields.get("context") for record in read_workbook(book, tmp_path)] == ["Al ran.", "Al ran.", None]


@pytest.mark.parametrize("rows", [[["label", "meaning"], ["good", "liked it"]], [["Comment"], ["Made in May"]]])
def test_a_sheet_with_a_code_book_or_a_note_is_skipped(tmp_path, rows):
    book = make_workbook(["text", "label"], ["Great", "good"])
    other = book.create_sheet("About", 0)
    for row in rows:
        other.append(row)
    assert [record.problem for record in read_workbook(book, tmp_path, task="classification")] == ["Great"]


def test_a_second_sheet_of_unlabelled_texts_is_refused_and_not_skipped(tmp_path):
    book = make_workbook(["text", "label"], ["Great", "good"])
    book.create_sheet("More").append(["text"])
    with pytest.raises(InputError, match="Sheet, More"):
        read_workbook(book, tmp_path, task="classification")


def test_quotes_that_would_join_rows_of_a_tsv_are_refused(tmp_path):
    texts = ["Fine", '"Great phone', "Bad", "Slow", 'A screen of 40"', "Good"]
    path = saved(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    with pytest.raises(InputError, match='a.tsv line 3.*"'):
        read(path, task="classification")


def test_a_quoted_cell_of_a_tsv_may_have_several_lines(tmp_path):
    path = saved(tmp_path / "a.tsv", 'text\tlabel\n"def f():\n\treturn 1"\tcode\n')
    assert read(path, task="classification")[0].problem == "def f():\n\treturn 1"


def test_a_parquet_time_that_python_cannot_hold_is_refused_with_its_column(tmp_path):
    times = pa.array([{"max": 1608822900000000000}], pa.struct({"max": pa.timestamp("us")}))
    pq.write_table(pa.table({"prompt": ["?"], "seen": times}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="a.parquet.*seen"):
        read(tmp_path / "a.parquet", OWN_REWARD)
