import csv
import errno
import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orarl
from orarl import predict
from orarl.data.settings import DataConfig
from orarl.jobs.generate import GeneratedResponse
from orarl.jobs.predict_output import OutputTable
from orarl.trainer.validation import Answerer
from tests.helpers import tiny
from tests.helpers.runs import ROOT

QUESTIONS = [row["prompt"] for row in tiny.rows(7)]


def test_a_csv_keeps_its_columns_and_gets_the_replies_of_validation(train, script_command, tmp_path):
    run = train()
    lines = ["ID;Question;Notes", *(f"00{n};{question};{'é' * (n % 2)}" for n, question in enumerate(QUESTIONS))]
    (tmp_path / "in é.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert script_command(predict, f"{run.path}:last", "in é.csv", "out.csv")[0] == 0
    added = [["response", "truncated"], *([row["response"], json.dumps(row["truncated"])] for row in run.answers(3))]
    assert list(csv.reader((tmp_path / "out.csv").open())) == [
        [*line.split(";"), *cells] for line, cells in zip(lines, added, strict=True)
    ]
    assert sorted(path.name for path in tmp_path.glob("*out*")) == ["out.csv"]
    for arguments, message in [
        (["in é.csv", "out.csv"], "is already there"),
        (["out.csv", "again.csv"], "--column prediction"),
        (["in é.csv", "out.txt"], "End it in one of"),
        (["none.csv", "again.csv"], "there is no file"),
    ]:
        code, _, errors = script_command(predict, run.path / "model", *arguments)
        assert code == 2 and message in errors


def test_parquet_keeps_its_types(model_dir, script_command, tmp_path):
    table = pa.table({"text": QUESTIONS, "id": pa.array(range(7), pa.int8()), "extra": [None, *[{"a": b"\0"}] * 6]})
    pq.write_table(table, tmp_path / "in.parquet")
    assert (
        script_command(
            predict, model_dir, "in.parquet", "out.parquet", "data.columns.prompt=text", "rollout.max_new_tokens=3"
        )[0]
        == 0
    )
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.drop_columns(["response", "truncated"]).equals(table)
    assert written["response"].to_pylist() == orarl.generate(
        model_dir, QUESTIONS, settings={"rollout.max_new_tokens": 3}
    )


def test_it_goes_on_where_it_stopped_and_only_with_the_same_job(model_dir, script_command, tmp_path, monkeypatch):
    rows = [{"prompt": question, "Nested": {"n": [number, None]}} for number, question in enumerate(QUESTIONS)]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    settings, asked, answer = ("rollout.max_new_tokens=3", "validation.batch_size=2"), [], Answerer.__call__

    def counted(self, **options):
        asked.append(len(self.data.examples))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answer(self, **options)

    monkeypatch.setattr("orarl.trainer.validation.BATCHES_PER_CALL", 1)
    assert script_command(predict, model_dir, "in.jsonl", "whole.jsonl", *settings)[0] == 0
    monkeypatch.setattr(Answerer, "__call__", counted)
    assert script_command(predict, model_dir, "in.jsonl", "out.jsonl", *settings)[0] == 130
    with (tmp_path / "out.jsonl.progress").open("a") as file:
        file.write('"cut sho')
    assert (
        "holds 4 responses from another"
        in script_command(predict, model_dir, "in.jsonl", "out.jsonl", "rollout.max_new_tokens=4")[2]
    )
    assert script_command(predict, model_dir, "in.jsonl", "out.jsonl", *settings)[0] == 0 and asked[3:] == [2, 1]
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    written = map(json.loads, (tmp_path / "out.jsonl").open())
    assert [{key: value for key, value in row.items() if key in ("prompt", "Nested")} for row in written] == rows


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_what_a_spreadsheet_would_run_stays_text(tmp_path, kind):
    texts = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\t=1", "-5", "a;=1\n=2"]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"=prompt": text} for text in texts])
    OutputTable(DataConfig(val_files=[str(source)]), tmp_path / f"out.{kind}", "response").write(
        [GeneratedResponse(text, None)] for text in texts
    )
    rows = csv.reader((tmp_path / f"out.{kind}").open(newline=""), delimiter="," if kind == "csv" else "\t")
    assert [row[:2] for row in rows] == [
        ["'=prompt", "response"],
        *([f"'{text}"] * 2 for text in texts[:5]),
        *([text] * 2 for text in texts[5:]),
    ]


SHORT = {"rollout.max_new_tokens": 3}


def strict_rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_blank_cell_gets_an_empty_response_in_its_place(model_dir, script_command, tmp_path, legacy):
    (tmp_path / "in.csv").write_text(f"id,text\n1,{QUESTIONS[0]}\n2,\n3, \n4,{QUESTIONS[1]}\n")
    settings = "data.columns.prompt=text", "rollout.max_new_tokens=3", f"data.legacy_reading={legacy}"
    assert script_command(predict, model_dir, "in.csv", "out.jsonl", *settings)[0] == 0
    first, last = orarl.generate(model_dir, QUESTIONS[:2], settings=SHORT)
    assert [row["response"] for row in strict_rows(tmp_path / "out.jsonl")] == [first, "", "", last]


def test_generate_answers_the_rows_of_a_dataframe(model_dir):
    table = pd.DataFrame({"id": range(7), "question": QUESTIONS})
    assert orarl.generate(model_dir, table, settings=SHORT) == orarl.generate(model_dir, QUESTIONS, settings=SHORT)


def test_a_nan_is_written_as_null(tmp_path):
    pq.write_table(pa.table({"prompt": ["?"], "x": [float("nan")], "y": [[float("inf")]]}), tmp_path / "in.parquet")
    table = OutputTable(DataConfig(val_files=[str(tmp_path / "in.parquet")]), tmp_path / "out.jsonl", "response")
    table.write(iter([[GeneratedResponse("a", True)]]))
    expected = {"prompt": "?", "x": None, "y": [None], "response": "a", "truncated": True}
    assert strict_rows(tmp_path / "out.jsonl") == [expected]


def test_samples_differ_and_do_not_depend_on_the_batches(model_dir, script_command, tmp_path, monkeypatch):
    prompts = [QUESTIONS[0]] * 3
    samples = orarl.generate(model_dir, prompts, settings=SHORT | {"rollout.temperature": 1, "rollout.n": 4})
    assert [len(of_prompt) for of_prompt in samples] == [4] * 3
    assert len({text for of_prompt in samples for text in of_prompt}) > 4
    monkeypatch.setattr("orarl.trainer.validation.BATCHES_PER_CALL", 1)
    pq.write_table(pa.table({"id": range(3), "prompt": prompts}), tmp_path / "in.parquet")
    settings = "rollout.max_new_tokens=3", "rollout.n=4", "validation.batch_size=1"
    assert script_command(predict, model_dir, "in.parquet", "out.parquet", *settings)[0] == 0
    written = [(row["id"], row["response"]) for row in pq.read_table(tmp_path / "out.parquet").to_pylist()]
    assert written == [(number, text) for number, of_prompt in enumerate(samples) for text in of_prompt]


def test_a_full_disk_names_the_file_and_keeps_the_responses(model_dir, script_command, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(2))
    monkeypatch.setattr("orarl.jobs.predict_output._to_json", full)
    code, _, errors = script_command(predict, model_dir, "in.jsonl", "out.jsonl", "rollout.max_new_tokens=3")
    assert code == 1
    assert str(tmp_path / "out.jsonl") in errors
    assert [path.name for path in tmp_path.glob("out*")] == ["out.jsonl.progress"]


def test_a_prediction_that_began_in_format_1_goes_on(script_command, tmp_path):
    """The header is the one that release 704c9ab writes for this job."""
    shutil.copytree(ROOT / "tests/fixtures/format_2/run/model", tmp_path / "model")
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "say red"}, {"prompt": "say the word"}])
    (tmp_path / "out.jsonl.progress").write_text('{"format": 1, "job": "b800aabc90b58f71"}\n"from before"\n')
    assert script_command(predict, "model", "in.jsonl", "out.jsonl")[0] == 0
    first, second = strict_rows(tmp_path / "out.jsonl")
    assert first == {"prompt": "say red", "response": "from before", "truncated": None}
    assert [second["response"]] == orarl.generate("model", ["say the word"])
