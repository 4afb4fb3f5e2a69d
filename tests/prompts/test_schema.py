"""A file has one schema, and no row is read in a way of its own."""

import csv
import io
import json
import random
from itertools import cycle

import numpy as np
import pytest

from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.prompts.records.reading import read_records, read_row
from orarl.prompts.records.schema import describe_schemas, schemas_as_json, shown_field, source_schemas
from orarl.runtime import refusals
from orarl.tasks import TASKS, task_of
from orarl.types import Prompt, Record
from tests.helpers.reading import OWN_REWARD, option_lines, oracles, prompts_to_predict, read, saved

REVIEWS = "text,label,topic\nGreat,good,toys\nBad,poor,food\nMeh,,toys\n"
MIXED = [{"question": "One?", "answer": "1"}, {"instruction": "Two?", "output": "2"}]


def chat(*texts):
    """Return messages in which the user and the assistant take turns."""
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts, strict=False)]


def answers(records):
    return [record.answer for record in records]


def as_csv(rows):
    """Return rows as the text of a CSV file, with lists as JSON."""
    text = io.StringIO()
    table = csv.DictWriter(text, list(rows[0]))
    table.writeheader()
    for row in rows:
        table.writerow({name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()})
    return text.getvalue()


def save_rows(path, rows):
    return saved(path, as_csv(rows) if path.suffix == ".csv" else rows)


def test_a_blank_label_is_not_taken_from_another_column(tmp_path):
    path = saved(tmp_path / "a.csv", REVIEWS)
    assert answers(read(path, OWN_REWARD, task="classification")) == ["good", "poor", None]
    with pytest.raises(InputError, match="line 4.*data.columns.answer"):
        read(path, task="classification")


def test_a_label_column_that_is_all_blank_is_still_the_label(tmp_path):
    path = saved(tmp_path / "a.csv", "text,label,topic\nMeh,,toys\n")
    assert read(path, OWN_REWARD, task="classification")[0].answer is None


def test_two_columns_that_may_be_the_label_are_refused_with_the_setting_for_each(tmp_path):
    path = saved(tmp_path / "a.csv", REVIEWS.replace("label", "sentiment"))
    with pytest.raises(InputError, match="data.columns.answer=sentiment or data.columns.answer=topic"):
        read(path, task="classification")
    assert read(path, task="classification", columns={"answer": "topic"})[0].answer == "toys"


def test_each_source_may_map_its_columns(tmp_path):
    first = saved(tmp_path / "a.csv", "Frage,answer\nEins?,1\n")
    second = saved(tmp_path / "b.jsonl", MIXED[:1])
    data = DataConfig(train_files=[{"path": str(first), "columns": {"prompt": "Frage"}}, str(second)], task="math")
    assert [record.problem for record in read_records(data, "train", ["task"])] == ["Eins?", "One?"]


def test_a_row_in_another_layout_is_named(tmp_path):
    with pytest.raises(InputError, match="line 2.*data.columns.prompt"):
        read(saved(tmp_path / "a.jsonl", MIXED), task="math")


def test_a_prompt_that_is_an_object_is_named_even_beside_a_label_of_messages(tmp_path):
    row = {"question": {"stem": "2+2?"}, "completion": [{"role": "assistant", "content": "4"}]}
    with pytest.raises(InputError, match="line 1.*data.columns.prompt=question.stem"):
        read(saved(tmp_path / "a.jsonl", [row]), task="math")


def test_in_an_environment_a_row_may_have_no_prompt_but_not_one_in_another_layout(tmp_path):
    rows = [{"prompt": "Go."}, {"seed": 1}]
    path = saved(tmp_path / "a.jsonl", rows)
    data = DataConfig(train_files=[str(path)])
    assert [record.problem for record in read_records(data, "train", None, in_environment=True)] == ["Go.", ""]
    saved(path, [*rows, {"messages": chat("Go.", "Done.")}])
    with pytest.raises(InputError, match="line 3.*data.columns.prompt"):
        read_records(data, "train", None, in_environment=True)


def test_legacy_reading_takes_rows_in_different_layouts(tmp_path):
    records = read(saved(tmp_path / "a.jsonl", MIXED), task="math", legacy_reading=True)
    assert [record.problem for record in records] == ["One?", "Two?"]
    assert answers(records) == ["1", "2"]


def test_legacy_reading_takes_a_blank_label_from_another_column(tmp_path):
    records = read(saved(tmp_path / "a.csv", REVIEWS), task="classification", legacy_reading=True)
    assert oracles(records) == ["good", "poor", "toys"]


def test_an_ambiguity_is_only_recorded_for_a_run_whose_refusals_are_waived(tmp_path):
    path = saved(tmp_path / "a.csv", "text,sentiment,topic\nGreat,good,toys\n")
    with refusals.waiving(True) as waived:
        assert read(path, task="classification")[0].answer == "good"
    assert len(waived) == 1


def test_the_schema_is_printed_and_can_be_stored(tmp_path):
    path = saved(tmp_path / "a.csv", "Frage,Context,gold\nWho?,Al is here.,Al\n")
    schemas = source_schemas(read(path, task="extractive_qa", columns={"prompt": "Frage", "answer": "gold"}))
    assert "prompt from Frage; label from gold (text); context from context" in describe_schemas(schemas)
    stored = json.loads(json.dumps(schemas_as_json(schemas)))
    assert stored[str(path)]["label_kind"] == "text"


def test_of_two_prompts_all_rows_take_the_one_that_says_more(tmp_path):
    rows = [{"prompt": "Hi", "messages": chat("Hi", "Ho")}, {"prompt": "A", "messages": chat("A", "B", "C", "D")}]
    records = read(saved(tmp_path / "a.jsonl", rows), OWN_REWARD)
    assert [record.problem for record in records] == [chat("Hi"), chat("A", "B", "C")]


def test_two_prompts_that_each_say_more_somewhere_are_refused(tmp_path):
    rows = [{"question": "2+2?", "prompt": "Solve: 2+2?"}, {"question": "Solve: 3+3?", "prompt": "3+3?"}]
    with pytest.raises(InputError, match="data.columns.prompt=question or data.columns.prompt=prompt"):
        read(saved(tmp_path / "a.jsonl", rows), OWN_REWARD)


def test_a_row_cannot_use_another_name_for_its_system_prompt(tmp_path):
    rows = [{"prompt": "a", "system": "Be brief."}, {"prompt": "b", "system_prompt": "Be kind."}]
    with pytest.raises(InputError, match="line 2.*data.columns.system_prompt=null"):
        read(saved(tmp_path / "a.jsonl", rows), OWN_REWARD)


def test_closing_turns_are_all_responses_or_all_prefills(tmp_path):
    rows = [{"messages": chat("2+2?", "It is 4"), "answer": "4"}, {"messages": chat("3+3?", "It is 7"), "answer": "6"}]
    path = saved(tmp_path / "a.jsonl", rows)
    with pytest.raises(InputError, match="data.closing_turn=reply or data.closing_turn=start"):
        read(path, task="math")
    assert [record.ending.assistant_prefill for record in read(path, task="math", closing_turn="reply")] == ["", ""]


def test_one_label_with_a_markdown_heading_does_not_become_a_maths_record(tmp_path):
    rows = [{"prompt": "a", "answer": "Intro\n#### Notes"}, {"prompt": "b", "answer": "Hello"}]
    assert {record.task for record in read(saved(tmp_path / "a.jsonl", rows), OWN_REWARD)} == {"custom"}


def test_the_last_question_of_an_alpaca_history_stays_in_the_prompt(tmp_path):
    row = {"instruction": "And Spain?", "history": [["France?", "Paris"]], "output": "Madrid"}
    (record,) = read(saved(tmp_path / "a.jsonl", [row]), task="extractive_qa")
    assert record.problem == chat("France?", "Paris", "And Spain?")


def test_squads_nested_file_gives_a_record_for_each_question(tmp_path):
    questions = [{"question": f"{word}?", "answers": [{"text": word, "answer_start": 0}]} for word in ("Al", "Bo")]
    document = {"version": "1.1", "data": [{"title": "T", "paragraphs": [{"context": "Al, Bo", "qas": questions}]}]}
    records = read(saved(tmp_path / "a.json", json.dumps(document)), task="extractive_qa")
    assert oracles(records) == ["Al", "Bo"]
    assert [shown_field(record, "context") for record in records] == ["Al, Bo"] * 2


@pytest.mark.parametrize("path", ["gold.texts.1", "gold.texts[1]", "a.b"])
def test_a_column_may_be_a_dotted_path(tmp_path, path):
    row = {"prompt": "?", "gold": {"texts": ["no", "yes"]}, "a.b": "yes"}
    assert read(saved(tmp_path / "a.jsonl", [row]), OWN_REWARD, columns={"answer": path})[0].answer == "yes"


def test_spiders_label_is_its_query_and_not_its_parse_tree(tmp_path):
    row = {"db_id": "shop", "question": "All?", "sql": {"select": [False, []]}, "query": "SELECT a FROM t"}
    assert read(saved(tmp_path / "dev.json", json.dumps([row])), task="sql")[0].answer == "SELECT a FROM t"


@pytest.mark.parametrize("role", ["CEO", "assistant"])
def test_a_json_label_with_a_role_is_no_message(tmp_path, role):
    label = [{"name": "Al", "role": role}]
    assert read(saved(tmp_path / "a.jsonl", [{"text": "Al", "label": label}]), task="json")[0].answer == label


def test_the_oracle_of_several_accepted_answers_is_one_of_them(tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"prompt": "?", "answer": ["text one", "text two"]}])
    assert oracles(read(path, OWN_REWARD)) == ["text one"]
    assert oracles(read(path, OWN_REWARD, label_kind="json")) == ['["text one", "text two"]']


@pytest.mark.parametrize("label", [[[2, 4], [10, 20]], "[[2, 4], [10, 20]]", {"time": [[2, 4], [10, 20]]}])
def test_a_response_is_scored_against_the_best_of_several_spans(label):
    task = TASKS["temporal_grounding"]
    record = Record("a line 1", "?", label, task.name)
    assert task.score("<answer>10 to 15</answer>", record)["overall"] == 0.5
    assert task.benchmark(["10 to 20"], [record])["miou"] == 1
    assert task.oracle(record) == "<answer>2 to 4</answer>"


def classes_file(tmp_path, labels):
    return saved(tmp_path / "a.jsonl", [{"text": "x", "label": label} for label in labels])


@pytest.mark.parametrize(
    ("common", "rare"), [("A", "A*"), ("typical", "atypical"), ("grade_10", "grade_11"), ("C", "C++")]
)
def test_distinct_classes_stay_distinct_even_if_one_is_rare(tmp_path, common, rare):
    path = classes_file(tmp_path, [common] * 9 + [rare])
    assert set(oracles(read(path, task="classification"))) == {common, rare}


@pytest.mark.parametrize(("response", "score"), [("A*", 1), ("a*.", 1), ("**A***", 1), ("A", 0), ("*A*", 0)])
def test_a_class_with_a_star_is_told_from_emphasis(response, score):
    record = Record("a line 1", "?", "A*", "classification", {"classes": ["A", "A*"]})
    assert TASKS["classification"].score(response, record)["overall"] == score


def test_rare_misspellings_of_a_class_are_named_unless_the_classes_are_listed(tmp_path):
    labels = ["pending_transfer"] * 5 + ["card_lost"] * 5 + ["Pending transfer", "pending_tranfer"]
    path = classes_file(tmp_path, labels)
    with pytest.raises(InputError, match="'Pending transfer' .*line 11.*'pending_tranfer' .*line 12"):
        oracles(read(path, task="classification"))
    assert oracles(read(path, task="classification", fields={"classes": sorted(set(labels))})) == labels


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_response_that_kto_labels_false_is_not_imitated(tmp_path, name):
    rows = [{"prompt": "a", "completion": "good", "label": True}, {"prompt": "b", "completion": "bad", "label": False}]
    path = save_rows(tmp_path / name, rows)
    assert answers(read(path, None)) == ["good", None]
    assert answers(read(path, None, columns={"answer": "completion"})) == ["good", None]
    assert answers(read(path, None, columns={"label": None})) == ["good", "bad"]


def test_a_label_of_0_or_1_beside_a_completion_is_refused_with_both_settings(tmp_path):
    path = saved(tmp_path / "a.csv", "prompt,completion,label\na,good,1\nb,bad,0\n")
    with pytest.raises(InputError, match="data.columns.desirable=label.*data.columns.label=null"):
        read(path, None)
    assert answers(read(path, None, columns={"desirable": "label"})) == ["good", None]


def test_a_table_of_texts_and_categories_is_told_its_task(tmp_path):
    with pytest.raises(InputError, match="data.task=classification"):
        read(saved(tmp_path / "a.csv", "text,category\nGreat,toys\n"))


def test_chats_need_no_task_where_nothing_is_sampled_but_still_a_label(tmp_path):
    data = DataConfig(train_files=[str(saved(tmp_path / "a.jsonl", [{"messages": chat("Hi", "Ho")}]))])
    assert oracles(read_records(data, "train", ["task"], needs_task=False)) == ["Ho"]
    saved(tmp_path / "a.jsonl", [{"prompt": "Hi", "reply": "Ho"}])
    with pytest.raises(InputError, match="data.columns.answer"):
        read_records(data, "train", ["task"], needs_task=False)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_blank_cell_in_a_file_to_predict_keeps_its_place(tmp_path, legacy):
    path = saved(tmp_path / "a.csv", "id,text\n1,Great\n2,\n3,Bad\n")
    assert prompts_to_predict(path, task="classification", legacy_reading=legacy) == ["Great", None, "Bad"]


def test_a_row_to_predict_in_another_layout_is_named_and_not_taken_for_blank(tmp_path):
    with pytest.raises(InputError, match="line 2.*data.columns.prompt"):
        prompts_to_predict(saved(tmp_path / "a.jsonl", [{"question": "a"}, {"prompt": "b"}]))


def test_a_row_to_predict_needs_only_the_mapped_columns_that_reach_the_prompt():
    data = DataConfig(columns={"prompt": "Frage", "answer": "gold"})
    assert read_row(data, {"Frage": "Eins?"}).problem == "Eins?"
    assert read_row(data, {"prompt": "One?"}).problem == "One?"
    with pytest.raises(InputError, match="data.columns.prompt=Frage"):
        read_row(data, {"Body": "One?"})


def test_equal_prompts_have_equal_hashes():
    written_out = Prompt(np.array([1, 2, 2], dtype=np.int64))
    repeated = Prompt(np.array([1, 2], dtype=np.int32), repeats=np.array([1, 2]))
    assert written_out == repeated
    assert hash(written_out) == hash(repeated)


# For each task, the two columns that a random table always has, and then those that it may have.
COLUMNS_BY_TASK = {
    "classification": ["text", "label", "topic", "sentiment", "comment", "output"],
    "multiple_choice": ["question", "answer", "label", "context"],
    "extractive_qa": ["question", "answer", "solution", "output", "context", "instruction"],
    None: ["prompt", "messages", "output", "system", "completion"],
}
OPTIONS_LIKE_LABELS = [["O", "A", "B", "AB"], ["0", "1", "2", "6"], ["E. coli", "w", "x", "y"]]


def random_table(rng):
    """Return a task, and rows that have several columns for one field and options that look like labels."""
    task = rng.choice(list(COLUMNS_BY_TASK))
    optional = COLUMNS_BY_TASK[task][2:]
    columns = COLUMNS_BY_TASK[task][:2] + rng.sample(optional, rng.randint(0, len(optional)))
    label_kind = rng.choice(["letter", "index", "option_text"])
    has_column_per_option = rng.random() < 0.5

    rows = []
    for index in range(rng.randint(3, 6)):
        row = {"id": str(index)} | {column: f"{column} {index}" for column in columns}
        if "messages" in row:
            later_turns = [f"turn {turn}" for turn in range(rng.choice([1, 3]))]
            row["messages"] = chat(row["prompt"], *later_turns)
        if task == "multiple_choice":
            options = rng.sample(rng.choice(OPTIONS_LIKE_LABELS), 4)
            right = rng.randrange(4)
            row |= dict(zip("ABCD", options, strict=True)) if has_column_per_option else {"options": options}
            labels = {"letter": "ABCD"[right], "index": str(right), "option_text": options[right]}
            row["answer"] = labels[label_kind]
        rows.append(row)
    return task, rows


def meanings(path, task, rows):
    """Return what each row means, by its id, or None if the file is refused."""
    try:
        records = read(save_rows(path, rows), OWN_REWARD, task=task)
    except InputError:
        return None
    meaning_by_id = {}
    for record in records:
        try:
            label = task_of(record).truth(record) if task == "multiple_choice" else record.answer
        except ValueError:
            label = None
        meaning_by_id[record.fields["id"]] = {
            "problem": chat(record.problem) if isinstance(record.problem, str) else record.problem,
            "label": label,
            "options": option_lines(record),
            "system": shown_field(record, "system"),
            "context": shown_field(record, "context"),
            "task": record.task,
        }
    return meaning_by_id


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_reordering_rows_or_columns_or_blanking_a_cell_never_changes_what_another_row_means(tmp_path, name):
    rng = random.Random(0)
    path = tmp_path / name
    comparisons = 0
    for _ in range(100):
        task, rows = random_table(rng)
        before = meanings(path, task, rows)
        columns = rng.sample(list(rows[0]), len(rows[0]))
        reordered = [{column: row[column] for column in columns} for row in rng.sample(rows, len(rows))]
        assert meanings(path, task, reordered) == before
        if before is None:
            continue

        columns.remove("id")
        for column in columns:
            blanked = rng.choice(rows)
            after = meanings(path, task, [row | {column: None} if row is blanked else row for row in rows])
            if after is not None:
                ignoring_blanked = {blanked["id"]: None}
                assert after | ignoring_blanked == before | ignoring_blanked
                comparisons += 1
    assert comparisons > 200
