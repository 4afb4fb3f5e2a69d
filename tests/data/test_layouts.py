"""The same conversation gives the same ids, in whichever layout and format it was saved."""

import gzip
import json

import datasets
import pandas as pd
import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.trainer import build
from tests.helpers import templates, tiny

SYSTEM, ASKED, REPLY = "Be brief.", "Say it.\n\n2+2?", "四 \\boxed{4}"
CHAT = [{"role": role, "content": text} for role, text in (("system", SYSTEM), ("user", ASKED), ("assistant", REPLY))]
PARTS = [m | {"content": [{"type": "text", "text": m["content"], "image": None}], "tool_calls": None} for m in CHAT]
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": REPLY}]
LAYOUTS = {
    "text": {"system": SYSTEM, "prompt": ASKED, "answer": REPLY},
    "messages": {"messages": CHAT},
    "parts": {"messages": PARTS},
    "messages as JSON": {"messages": json.dumps(CHAT)},
    "system column": {"System": SYSTEM, "messages": CHAT[1:]},
    "ShareGPT": {"system": SYSTEM, "conversations": SHAREGPT},
    "Alpaca": {"system": SYSTEM, "Instruction": "Say it.", "Input": "2+2?", "Output": REPLY},
    "SQuAD": {"system": SYSTEM, "context": "Say it.", "question": "2+2?", "answers": REPLY},
    "completion": {"system": SYSTEM, "prompt": ASKED, "completion": REPLY},
    "chat completion": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "leftover question": {"question": "2+2?", "prompt": CHAT[:2], "answer": REPLY},
    "leftover messages": {"prompt": CHAT[:2], "messages": CHAT[1:]},
    "leftover prompt": {"prompt": "2+2?", "messages": CHAT},
}


def cells(rows):
    return pd.DataFrame(rows).map(lambda value: value if isinstance(value, str) else json.dumps(value))


FORMATS = {
    "a.jsonl": lambda rows, path: tiny.write_jsonl(path, rows),
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "a.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "columns.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "index.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="index"),
    "split.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="split"),
    "a.csv": lambda rows, path: cells(rows).to_csv(path),
    "a.csv.gz": lambda rows, path: cells(rows).to_csv(path),
    "a.xlsx": lambda rows, path: cells(rows).to_excel(path),
    "a.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return templates.save_files(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="module")
def write(folder):
    return templates.Writer(folder)


def records(source, *overrides):
    return build.read_split(
        load_config([f"data.train_files='{source}'", "data.task=extractive_qa", *overrides]), "train"
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_layout_in_each_format_gives_the_same_ids(name, write, tmp_path):
    found = {}
    for number, (layout, row) in enumerate(LAYOUTS.items()):
        FORMATS[name]([row, row], path := tmp_path / f"{number}{name}")
        example = write.prompts.examples(records(path, "data.task=math"), write.config.media)[1]
        found[layout] = write.text([*example.prompt.ids, *write.oracles([example])[0].ids])
    asked = [CHAT[0], CHAT[1] | {"content": f"{ASKED}\nReason step by step, and put your final answer in \\boxed{{}}."}]
    whole = write.files.tokenizer.apply_chat_template([*asked, CHAT[2]], tokenize=False)
    assert found == dict.fromkeys(LAYOUTS, whole.rstrip())


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["A. red", "B. blue"]},
        {"options": ["red", "blue"]},
        {"options": {"A": "red", "B": "blue"}},
        {"choices": {"label": ["A", "B"], "text": ["red", "blue"]}},
        {"Choices": '["red", "blue"]'},
        {"metadata": {"options": ["A. red", "B. blue"]}},
    ],
)
def test_options_reach_text_and_messages_once(write, options):
    expected = write({"prompt": "Which?\nA. red\nB. blue", "answer": "B"}, "video_qa")
    for problem in ("Which?", [{"role": "user", "content": "Which?"}], "Which?\nA. red\nB. blue"):
        assert write({"prompt": problem, "answer": "B", **options}, "video_qa") == expected
    assert write({"prompt": "Which?", "answer": "blue", **options}, "video_qa") == expected


def test_options_whose_words_a_question_only_mentions_are_still_added(write):
    row = {"prompt": "Are they red or blue? Be brief.", "options": ["red", "blue"], "answer": "B"}
    assert "\nA. red\nB. blue\n" in write(row, "video_qa")[0]
    assert write(row | {"prompt": "Which? (A) red (B) blue"}, "video_qa")[0].count("red") == 1


def test_a_prompt_beside_longer_messages_does_not_get_their_last_answer(write):
    later = [{"role": "user", "content": "And 3+3?"}, {"role": "assistant", "content": "6"}]
    assert write({"prompt": CHAT[:2], "messages": CHAT + later}) == write({"messages": CHAT + later})


def test_a_null_key_in_a_part_is_absent_and_an_unknown_part_is_refused(tmp_path):
    parts = [{"type": "image", "text": None}, {"type": "text", "text": "What?"}]
    row = {"messages": [{"role": "user", "content": parts}], "images": ["a.png"], "answer": "x"}
    (record,) = records(tiny.write_jsonl(tmp_path / "a.jsonl", [row]))
    assert record.text == "What?" and len(record.media) == 1
    parts[0] = {"type": "audio"}
    with pytest.raises(InputError, match="line 1.*audio"):
        records(tiny.write_jsonl(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize("how", ["save_to_disk", "to_parquet"])
def test_json_and_class_columns_give_what_they_mean(tmp_path, how):
    features = {"prompt": datasets.List(datasets.Json()), "answer": datasets.Json()}
    features["label"] = datasets.ClassLabel(names=["negative", "positive"])
    rows = [{"prompt": CHAT[1:2], "answer": '"Paris"', "label": 1}]
    getattr(datasets.Dataset.from_list(rows, datasets.Features(features)), how)(path := tmp_path / "a.parquet")
    assert [(record.problem, record.answer) for record in records(path)] == [(CHAT[1:2], "Paris")]
    (record,) = records(path, "+data.columns.answer=label")
    assert (record.answer, record.fields["label"]) == ("positive", 1)


def test_a_split_can_be_sliced(tmp_path):
    rows = [{"prompt": f"q{number}", "answer": "a"} for number in range(10)]
    (tmp_path / "files").mkdir()
    tiny.write_jsonl(tmp_path / "files" / "train.jsonl", rows)
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    for name in ("files", "saved"):
        assert [record.text for record in records(f"hf:{tmp_path / name}:train[:2]")] == ["q0", "q1"]
        assert [record.text for record in records(f"hf:{tmp_path / name}:train[90%:]+train[1:2]")] == ["q9", "q1"]
    with pytest.raises(InputError, match="one saved Dataset with no splits"):
        records(f"hf:{tmp_path / 'saved'}:train[:8]", f"data.val_files='hf:{tmp_path / 'saved'}:train[5:]'")
    with pytest.raises(InputError, match="has only the splits train"):
        records(f"hf:{tmp_path / 'files'}:test[:2]")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.xlsx"])
def test_a_blank_field_is_empty_text_and_a_mistyped_one_is_refused(folder, tmp_path, name):
    frame, path, template = (
        pd.DataFrame([{"prompt": "Q?", "answer": "a", "hint": None}]),
        tmp_path / name,
        tmp_path / "p",
    )
    saves = {"a.csv": frame.to_csv, "a.parquet": frame.to_parquet, "a.xlsx": frame.to_excel}
    saves.get(name, lambda path: frame.to_json(path, orient="records", lines=True))(path)
    template.write_text("{{ content }} Hint: {{ hint | trim }}.{% if hint is not none %} Use it.{% endif %}")
    (record,) = records(path, setting := f"data.format_prompt={template}")
    assert "user\nQ? Hint: .<" in templates.Writer(folder, setting).prompts.render(record)
    template.write_text("{{ content }} {{ hnit }}")
    with pytest.raises(InputError, match="'hnit' is undefined"):
        records(path, setting)


def test_a_template_words_messages_too_and_what_it_shows_is_not_added_again(folder, tmp_path):
    (tmp_path / "p").write_text("Text: {{ context }} Question: {{ content }}")
    write = templates.Writer(folder, f"data.format_prompt={tmp_path / 'p'}")
    prompt, _ = write({"messages": CHAT, "context": "Once."})
    assert f"user\nText: Once. Question: {ASKED}<" in prompt and prompt.count("Once.") == 1


def test_nan_is_a_missing_label(tmp_path):
    with pytest.raises(InputError, match="line 1 has no answer"):
        records(tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q?", "answer": float("nan")}]))


def test_a_workbooks_cells_are_the_text_that_they_show(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in (
        ["My quiz"],
        [],
        ["Question", "Answer"],
        ["a", 18],
        ["b", 0.1 + 0.2],
        ["c", 7],
        ["d", 0.25],
        ["e", 5e-5],
    ):
        book.active.append(row)
    book.active["B6"].number_format, book.active["B7"].number_format = "000", "0%"
    book.create_sheet("Notes").append(["Nothing here"])
    book.save(path := tmp_path / "a.xlsx")
    assert [record.answer for record in records(path)] == ["18", "0.3", "007", "25%", "0.00005"]
    book.create_sheet("More").append(["question", "answer"])
    book.save(path)
    with pytest.raises(InputError, match="sheets Sheet, More"):
        records(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'[\n {"prompt": "q", "answer": "a"}\n]', "JSON array"),
        ("a.jsonl", b'{"prompt": {"0": "q"}, "answer": {"0": "a"}}', "pandas"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "q"}\n' * 99)[:-12], "cut short"),
        ("a.jsonl.gz", gzip.compress(b"\n" * 10**6), "unpacks to more than 100 times"),
        ("a.xlsx", b"prompt,answer", "not a readable workbook"),
        ("a.jsonl", b"""{"conversations": "[{'from': 'human', 'value': 'q'}]"}""", "not JSON"),
    ],
    ids=str.split("array pandas cut bomb workbook repr"),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr("orarl.data.limits.PACKED_BYTES", 10**5)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        records(tmp_path / name)


def test_the_dry_run_lists_the_columns_that_nothing_reads_and_null_leaves_one_out(base, tmp_path):
    rows = [row | {"id": 1, "context": "bird", "response": "no"} for row in tiny.rows()]
    settings = [*base, f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}", "trainer.dry_run=true"]
    text = build.dry_run(load_config(settings))
    assert "Columns that nothing reads: id, response\n" in text and "user bird" in text.replace("<s> ", "")
    assert "context" not in records(tmp_path / "a.jsonl", "+data.columns.context=null")[0].fields
