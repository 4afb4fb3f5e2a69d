"""Whether a multiple-choice label is a letter, a text or an index is decided for its whole file."""

import pandas as pd
import pytest

from orarl.config.command_line import as_override
from orarl.errors import InputError
from orarl.jobs.mixture.candidates import candidate, source_records
from orarl.jobs.mixture.manifest import Source
from orarl.tasks import TASKS
from orarl.trainer.dry_run import describe_run
from orarl.trainer.run.settings import load_config
from orarl.types import Record
from tests.helpers import tiny_agent
from tests.helpers.reading import OWN_REWARD, option_lines, oracles, read, saved

BLOOD = ["O", "A", "B", "AB"]
EVEN = [2, 4, 6, 8]
CITIES = ["Rome", "Paris"]


@pytest.fixture
def letters(tmp_path):
    """Give a function that reads a file of (options, label) pairs, and returns the letters of the right options."""

    def read_letters(*pairs, task="multiple_choice", **settings):
        rows = [{"question": "Which?", "options": options, "answer": label} for options, label in pairs]
        records = read(saved(tmp_path / "a.jsonl", rows), task=task, **settings)
        return "".join(oracle.removeprefix("<answer>").removesuffix("</answer>") for oracle in oracles(records))

    return read_letters


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(["E. coli", "Yeast", "Mouse", "Fly"], "E. coli")], "A"),
        ([(["Yeast", "E. coli", "Mouse", "Fly", "Rat"], "E. coli")], "B"),
        ([(BLOOD, "A"), (CITIES, "Paris")], "BB"),
        ([(BLOOD, "A"), (CITIES, "B")], "AB"),
        ([(EVEN, 2), (EVEN, 8)], "AD"),
        ([(EVEN, 2), (CITIES, 1)], "CB"),
        ([(EVEN, "2.0"), (EVEN, "0.0")], "CA"),
        ([(CITIES, "B. Paris"), (CITIES, "(a)")], "BA"),
        ([({"label": ["1", "2"], "text": CITIES}, "2"), ({"label": ["A", "B"], "text": CITIES}, "A")], "BA"),
    ],
)
def test_the_other_rows_say_how_a_label_is_read(letters, pairs, expected):
    assert letters(*pairs) == expected


@pytest.mark.parametrize(
    ("pair", "readings"),
    [((BLOOD, "A"), {"letter": "A", "option_text": "B"}), ((EVEN, 2), {"index": "C", "option_text": "A"})],
)
def test_a_file_that_fits_two_readings_is_refused_with_the_setting_for_each(letters, pair, readings):
    for kind, letter in readings.items():
        with pytest.raises(InputError, match=f"line 1.*data.label_kind={kind}"):
            letters(pair)
        assert letters(pair, label_kind=kind) == letter


def test_counting_from_1_is_never_assumed(letters):
    with pytest.raises(InputError, match="line 2.*data.label_kind=index_from_1"):
        letters((CITIES, 1), (CITIES, 2))
    assert letters((CITIES, 1), (CITIES, 2), label_kind="index_from_1") == "AB"


def test_a_letter_past_the_last_listed_option_is_refused(letters):
    with pytest.raises(InputError, match="line 2.*'C'"):
        letters((CITIES, "A"), (CITIES, "C"))


def test_a_letter_past_the_last_option_in_the_question_is_refused(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"question": "Which? A. x B. y", "answer": "C"}])
    with pytest.raises(InputError, match="line 1.*'C'"):
        read(path, task="multiple_choice")


def test_a_row_with_another_kind_of_label_is_named(letters):
    with pytest.raises(InputError, match="line 3.*'Paris'.*data.label_kind=letter"):
        letters((CITIES, "A"), (CITIES, "B"), (CITIES, "Paris"))


def test_a_mixture_of_video_data_sets_may_have_letters_and_texts_if_no_row_is_in_doubt(letters):
    assert letters((CITIES, "A"), (CITIES, "Paris"), task="video_qa") == "AB"
    with pytest.raises(InputError, match="data.label_kind"):
        letters((CITIES, "A"), (CITIES, "Paris"), (BLOOD, "A"), task="video_qa")


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("question,A,B,C,answer\nWhich?,Rome,Paris,,B\n", {}),
        ("Question,Option A,Option B,Answer\nWhich?,Rome,Paris,Paris\n", {}),
        ("question,one,two,answer\nWhich?,Rome,Paris,1\n", {"columns": {"options": ["one", "two"]}}),
        ("question,options,answer\nWhich?,\"['Rome', 'Paris']\",B\n", {}),
        ("question,choices,answer\nWhich?,\"['Rome', 'Paris']\",B\n", {}),
        ("question,choices,answer\nWhich?,['Rome' 'Paris'],B\n", {}),
    ],
)
def test_options_are_read_in_each_way_that_a_table_holds_them(tmp_path, text, settings):
    records = read(saved(tmp_path / "a.csv", text), task="multiple_choice", **settings)
    assert option_lines(records[0]) == ["A. Rome", "B. Paris"]
    assert oracles(records) == ["<answer>B</answer>"]


def test_a_table_of_choices_gives_the_same_in_each_format(tmp_path):
    frame = pd.DataFrame({"question": ["Sum?", "Half?"], "A": [2, 1], "B": [4, 3], "C": [6, 5], "answer": [1, 0]})
    frame.to_csv(tmp_path / "a.csv", sep=";")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json")
    for path in tmp_path.iterdir():
        records = read(path, task="multiple_choice")
        assert option_lines(records[1]) == ["A. 1", "B. 3", "C. 5"]
        assert oracles(records) == ["<answer>B</answer>", "<answer>A</answer>"]


def test_a_blank_option_leaves_the_others_their_letters(tmp_path):
    (record,) = read(saved(tmp_path / "a.csv", "question,A,B,C,answer\nWhich?,x,,z,C\n"), task="multiple_choice")
    assert option_lines(record)[-1] == "C. z"


def test_with_no_task_lettered_columns_are_options_if_the_labels_are_letters(tmp_path):
    (record,) = read(saved(tmp_path / "a.csv", "prompt,A,B,answer\nWhich?,x,y,B\n"), OWN_REWARD)
    assert option_lines(record) == ["A. x", "B. y"]


def test_with_no_task_lettered_columns_are_no_options_beside_other_labels(tmp_path):
    (record,) = read(saved(tmp_path / "a.csv", "prompt,a,b,answer\nSum?,1,2,3\n"), OWN_REWARD)
    assert option_lines(record) == []


def test_a_choice_without_options_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2.*data.columns.options"):
        read(saved(tmp_path / "a.csv", "question,one,two,answer\nWhich?,Rome,Paris,B\n"), task="multiple_choice")


@pytest.mark.parametrize("options", ["question.choices", "question.choices[].text", "question.choices.text"])
def test_commonsense_qa_is_read_with_dotted_paths(tmp_path, options):
    choices = [{"label": "A", "text": "Rome"}, {"label": "B", "text": "Paris"}]
    path = saved(tmp_path / "a.jsonl", [{"answerKey": "B", "question": {"stem": "Which?", "choices": choices}}])
    with pytest.raises(InputError, match="data.columns.prompt=question.stem"):
        read(path, task="multiple_choice")
    (record,) = read(path, task="multiple_choice", columns={"prompt": "question.stem", "options": options})
    assert record.problem == "Which?"
    assert option_lines(record) == ["A. Rome", "B. Paris"]
    assert record.answer == "B"


@pytest.mark.parametrize(
    ("response", "accuracy"),
    [
        ("A car moves, so the answer is B.", 1),
        ("b", 1),
        ("B. vitamin C", 1),
        ("I think B", 1),
        ("A is wrong. Answer: **B**", 1),
        ("The answer is B because C is too slow.", 1),
        ("<answer>B</answer>", 1),
        ("B or C or D or A", 0),
        ("B. x\nC. y", 0),
        ("The answer is B or C.", 0),
        ("The answer is not B.", 0),
        ("A or B", 0),
    ],
)
def test_the_benchmark_reads_the_one_letter_that_a_response_settles_on(response, accuracy):
    record = Record("a line 1", "?", "B", "multiple_choice", {"options": list("wxyz")})
    assert TASKS["multiple_choice"].benchmark([response], [record])["accuracy"] == accuracy


def test_a_prepared_mixture_may_call_its_options_by_both_names(tmp_path):
    rows = [{"problem": "Which?", name: CITIES, "answer": "B"} for name in ("options", "choices")]
    records = read(saved(tmp_path / "a.jsonl", rows), task="video_qa")
    assert [option_lines(record) for record in records] == [["A. Rome", "B. Paris"]] * 2


def test_a_source_of_a_mixture_is_read_by_one_schema_and_written_with_letters(tmp_path):
    rows = [{"problem": "?", "video": "a.mp4", "options": BLOOD, "answer": label} for label in ("A", "AB")]
    source = Source(name="blood", input="a.jsonl", task="video_qa", quota=2)
    records = source_records([("a line 1", rows[0]), ("a line 2", rows[1])], source, tmp_path)
    assert [candidate(record, tmp_path, must_exist=False).row["answer"] for record in records] == ["B", "D"]


@pytest.mark.parametrize(
    "source",
    [
        ["data.train_files=a.csv", as_override("data.columns.options=[one,two]"), "data.label_kind=option_text"],
        ["data.train_files=[{path: a.csv, columns: {options: [one, two]}, label_kind: option_text}]"],
    ],
)
def test_a_dry_run_shows_the_schema_and_the_options(tmp_path, monkeypatch, caplog, source):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "a.csv", "question,one,two,answer\nWhich?,O,A,A\n")
    settings = [f"model.path={tiny_agent.save_model(tmp_path / 'model')}", "data.task=multiple_choice", *source]
    text = describe_run(load_config([*settings, "reward.processes=0"]))
    assert "Which?\nA. O\nB. A\n" in text
    assert "options from one, two" in caplog.text
