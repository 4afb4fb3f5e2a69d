"""`orarl predict` and `orarl.generate` give responses to records that have no labels."""

import csv
import errno
import json
import shutil
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orarl
from orarl import predict
from orarl.data.settings import DataConfig
from orarl.jobs.generate import GeneratedResponse
from orarl.jobs.predict_output import OutputTable
from orarl.trainer.validation import ResponseGenerator
from tests.helpers import tiny
from tests.helpers.runs import ROOT

QUESTIONS = [row["prompt"] for row in tiny.rows(7)]
SHORT = {"rollout.max_new_tokens": 3}
SHORT_OVERRIDE = "rollout.max_new_tokens=3"


@pytest.fixture
def run_predict(script_command):
    return partial(script_command, predict)


@pytest.fixture
def one_batch_per_chunk(monkeypatch):
    monkeypatch.setattr("orarl.trainer.validation.BATCHES_PER_CALL", 1)


def read_jsonl(path):
    """Read strict JSON, which has no NaN."""
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def read_csv(path, delimiter=","):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_a_csv_keeps_its_columns_and_gets_the_responses_of_validation(train, run_predict, tmp_path):
    run = train()
    header = ["ID", "Question", "Notes"]
    rows = [[f"00{index}", question, "é" if index % 2 else ""] for index, question in enumerate(QUESTIONS)]
    lines = [";".join(cells) for cells in [header, *rows]]
    (tmp_path / "in é.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    run_predict(f"{run.path}:last", "in é.csv", "out.csv").succeeded()

    expected = [[*header, "response", "truncated"]]
    for cells, prediction in zip(rows, run.answers(3), strict=True):
        expected.append([*cells, prediction["response"], json.dumps(prediction["truncated"])])
    assert read_csv(tmp_path / "out.csv") == expected
    assert [path.name for path in tmp_path.glob("*out*")] == ["out.csv"]


@pytest.mark.parametrize(
    ("records", "output", "named"),
    [
        ("in.csv", "answered.csv", ["answered.csv"]),
        ("answered.csv", "out.csv", ["response", "--column"]),
        ("in.csv", "out.txt", ["out.txt", ".jsonl"]),
        ("none.csv", "out.csv", ["none.csv"]),
    ],
)
def test_a_bad_input_or_output_is_refused(model_dir, run_predict, tmp_path, records, output, named):
    (tmp_path / "in.csv").write_text("prompt\nsay red\n")
    (tmp_path / "answered.csv").write_text("prompt,response\nsay red,red\n")
    run_predict(model_dir, records, output).refused(*named)


def test_parquet_keeps_its_types(model_dir, run_predict, tmp_path):
    table = pa.table({"text": QUESTIONS, "id": pa.array(range(7), pa.int8()), "extra": [None] + [{"a": b"\0"}] * 6})
    pq.write_table(table, tmp_path / "in.parquet")
    run_predict(model_dir, "in.parquet", "out.parquet", "data.columns.prompt=text", SHORT_OVERRIDE).succeeded()
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.drop_columns(["response", "truncated"]).equals(table)
    assert written["response"].to_pylist() == orarl.generate(model_dir, QUESTIONS, settings=SHORT)


def test_it_resumes_where_it_stopped_and_only_the_same_job(
    model_dir, run_predict, tmp_path, monkeypatch, one_batch_per_chunk
):
    rows = [{"prompt": question, "Nested": {"n": [index, None]}} for index, question in enumerate(QUESTIONS)]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    settings = [SHORT_OVERRIDE, "validation.batch_size=2"]
    run_predict(model_dir, "in.jsonl", "whole.jsonl", *settings).succeeded()

    chunk_sizes = []
    generate = ResponseGenerator.__call__

    def interrupt_the_third_chunk(self, **options):
        chunk_sizes.append(len(self.data.examples))
        if len(chunk_sizes) == 3:
            raise KeyboardInterrupt
        return generate(self, **options)

    monkeypatch.setattr(ResponseGenerator, "__call__", interrupt_the_third_chunk)
    assert run_predict(model_dir, "in.jsonl", "out.jsonl", *settings).code == 130
    with (tmp_path / "out.jsonl.progress").open("a") as file:
        file.write('"cut sho')

    run_predict(model_dir, "in.jsonl", "out.jsonl", "rollout.max_new_tokens=4").refused("out.jsonl.progress", " 4 ")
    run_predict(model_dir, "in.jsonl", "out.jsonl", *settings).succeeded()
    assert chunk_sizes[3:] == [2, 1]
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert [{"prompt": row["prompt"], "Nested": row["Nested"]} for row in read_jsonl(tmp_path / "out.jsonl")] == rows


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_what_a_spreadsheet_would_run_stays_text(tmp_path, name, delimiter):
    formulas = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\t=1"]
    harmless = ["-5", "a;=1\n=2"]
    texts = formulas + harmless
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"=prompt": text} for text in texts])
    table = OutputTable(DataConfig(val_files=[str(source)]), tmp_path / name, "response")
    table.write([GeneratedResponse(text, None)] for text in texts)

    header, *rows = read_csv(tmp_path / name, delimiter)
    expected = [f"'{text}" for text in formulas] + harmless
    assert header[:2] == ["'=prompt", "response"]
    assert [row[0] for row in rows] == expected
    assert [row[1] for row in rows] == expected


@pytest.mark.parametrize("legacy", [False, True])
def test_a_blank_cell_gets_an_empty_response(model_dir, run_predict, tmp_path, legacy):
    (tmp_path / "in.csv").write_text(f"id,text\n1,{QUESTIONS[0]}\n2,\n3, \n4,{QUESTIONS[1]}\n")
    settings = ["data.columns.prompt=text", SHORT_OVERRIDE, f"data.legacy_reading={legacy}"]
    run_predict(model_dir, "in.csv", "out.jsonl", *settings).succeeded()
    first, last = orarl.generate(model_dir, QUESTIONS[:2], settings=SHORT)
    assert [row["response"] for row in read_jsonl(tmp_path / "out.jsonl")] == [first, "", "", last]


def test_generate_takes_the_rows_of_a_dataframe(model_dir):
    table = pd.DataFrame({"id": range(7), "question": QUESTIONS})
    assert orarl.generate(model_dir, table, settings=SHORT) == orarl.generate(model_dir, QUESTIONS, settings=SHORT)


def test_nan_and_infinity_are_written_as_null(tmp_path):
    pq.write_table(pa.table({"prompt": ["?"], "x": [float("nan")], "y": [[float("inf")]]}), tmp_path / "in.parquet")
    table = OutputTable(DataConfig(val_files=[str(tmp_path / "in.parquet")]), tmp_path / "out.jsonl", "response")
    table.write(iter([[GeneratedResponse("a", True)]]))
    expected = {"prompt": "?", "x": None, "y": [None], "response": "a", "truncated": True}
    assert read_jsonl(tmp_path / "out.jsonl") == [expected]


def test_samples_differ_and_do_not_depend_on_the_batches(model_dir, run_predict, tmp_path, one_batch_per_chunk):
    prompts = [QUESTIONS[0]] * 3
    samples = orarl.generate(model_dir, prompts, settings=SHORT | {"rollout.temperature": 1, "rollout.n": 4})
    assert [len(of_prompt) for of_prompt in samples] == [4, 4, 4]
    texts = samples[0] + samples[1] + samples[2]
    assert len(set(texts)) > 4

    pq.write_table(pa.table({"id": range(3), "prompt": prompts}), tmp_path / "in.parquet")
    settings = [SHORT_OVERRIDE, "rollout.n=4", "validation.batch_size=1"]
    run_predict(model_dir, "in.parquet", "out.parquet", *settings).succeeded()
    written = pq.read_table(tmp_path / "out.parquet")
    assert written["id"].to_pylist() == [0] * 4 + [1] * 4 + [2] * 4
    assert written["response"].to_pylist() == texts


def test_a_full_disk_names_the_file_and_keeps_the_responses(model_dir, run_predict, tmp_path, monkeypatch):
    def fail_as_a_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(2))
    monkeypatch.setattr("orarl.jobs.predict_output._to_json", fail_as_a_full_disk)
    result = run_predict(model_dir, "in.jsonl", "out.jsonl", SHORT_OVERRIDE)
    assert result.code == 1
    assert str(tmp_path / "out.jsonl") in result.stderr
    assert [path.name for path in tmp_path.glob("out*")] == ["out.jsonl.progress"]


def test_a_prediction_that_began_in_format_1_resumes(run_predict, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format_2/run/model", tmp_path / "model")
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "say red"}, {"prompt": "say the word"}])
    # Release 704c9ab writes this header for this job.
    (tmp_path / "out.jsonl.progress").write_text('{"format": 1, "job": "b800aabc90b58f71"}\n"from before"\n')
    run_predict("model", "in.jsonl", "out.jsonl").succeeded()
    first, second = read_jsonl(tmp_path / "out.jsonl")
    assert first == {"prompt": "say red", "response": "from before", "truncated": None}
    assert [second["response"]] == orarl.generate("model", ["say the word"])
