import asyncio
import json
import runpy
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import orarl
from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.tasks import TASKS, sql
from orarl.trainer import build
from orarl.types import Record
from tests.helpers import tiny, tiny_agent
from tests.helpers.runs import ROOT, series


def record(task, answer, **fields):
    return Record("a line 1", "?", answer, task, fields)


def score(reply, *arguments, **fields):
    return TASKS[arguments[0]].score(reply, record(*arguments, **fields))["overall"]


def test_a_plain_csv_needs_only_its_task_and_the_score_rises(train, tmp_path):
    lines = [f"{word} {other},{label}" for word, label in (("cat", "red"), ("dog", "blue")) for other in tiny.WORDS]
    (path := tmp_path / "reviews.csv").write_text("\n".join(["Text,Label", *lines, "cat now now, Red"]))
    run = train(
        f"data.train_files={path}",
        f"data.val_files={path}",
        "data.task=classification",
        "algorithm=sft",
        "trainer.steps=40",
        "actor.lr=3e-3",
    )
    assert run.settings(["data.fields"]) == {"data.fields": {"classes": ["blue", "red"]}}
    assert series(run, "val/macro_f1")[0] < 0.2 and series(run, "val/macro_f1")[-1] > 0.9
    assert orarl.generate(run.path / "model", ["dog one", "cat two"]) == ["blue", "red"]


def test_macro_f1_and_confusions():
    records = [record("classification", label, classes=["a", "b", "c"]) for label in "aaabbc"]
    found = TASKS["classification"].benchmark(["A.", "a", "b", "b", "a or b", "b"], records)
    confused = dict.fromkeys(["a taken for b", "b taken for no class", "c taken for b"], 1 / 6)
    assert found == pytest.approx({"accuracy": 0.5, "macro_f1": (0.8 + 0.4 + 0) / 3} | confused)


@pytest.mark.parametrize(
    ("row", "letter"),
    [
        ({"choices": ["x", "y", "z"], "answer": 1}, "B"),
        ({"choices": '["x", "y", "z"]', "label": "2"}, "C"),
        ({"options": ["x", "y"], "answer": "y"}, "B"),
        ({"options": ["10", "20"], "answer": "20"}, "B"),
        ({"choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answerKey": "2"}, "B"),
    ],
)
def test_the_labels_of_multiple_choice(tmp_path, row, letter):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "?", **row}])
    (read,) = build.read_split(load_config([f"data.train_files={path}", "data.task=multiple_choice"]), "train")
    assert TASKS[read.task].oracle(read) == f"<answer>{letter}</answer>" and read.task == "multiple_choice"


def test_json_earns_by_field_and_must_follow_its_schema():
    label = {"name": "Ada", "born": {"year": 1815}, "tags": ["a", "b"], "died": None}
    assert score('```json\n{"tags": ["b", "a"], "born": {"year": 1815.0}, "name": "Ada"}\n```', "json", label) == 1
    assert score('{"name": "Ada", "born": {"year": "1815"}}', "json", json.dumps(label)) == pytest.approx(1 / 3)
    assert score('{"name": "Ada"}', "json", label, schema={"required": ["born"]}) == score("Ada", "json", label) == 0
    assert score('[{"a": 1, "b": 2}, {"a": 2, "b": 1}]', "json", [{"a": 1, "b": 1}, {"a": 2, "b": 2}]) == 0
    with pytest.raises(InputError, match="its schema cannot be used"):
        score("{}", "json", label, schema={"$ref": "other.json"})


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("[10, 20, 30, 40]", [40, 30, 20, 10], 0),
        ('{"box": [1, 2, 4, 3]}', {"box": [1, 2, 3, 4]}, 0.5),
        ('{"lol": null}', {"people": [], "date": None}, 0),
        ('{"people": {}}', {"people": [], "date": None}, 0),
        ('{"date": []}', {"people": [], "date": None}, 0),
        ("[]", {"people": [], "date": None}, 0),
        ('{"people": []}', {"people": [], "date": None}, 1),
        ('[{"a": 1, "lol": null}]', [{"a": 1}], 2 / 3),
    ],
)
def test_json_numbers_keep_their_order_and_foreign_keys_and_wrong_types_cost(reply, label, expected):
    assert score(reply, "json", label) == pytest.approx(expected)


def test_a_json_key_that_the_instruction_names_may_be_null():
    assert score('{"a": 1, "b": null}', "json", {"a": 1}, json_fields=["a", "b"]) == 1


@pytest.fixture
def shop(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "shop #1?.db")) as connection, connection:
        connection.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x'), (2, 'y'), (2, 'y')")
    return path


def test_sql_compares_results(shop):
    own = {"database": str(shop)}
    assert score("```sql\nselect a * 1.0 from t order by a desc;\n```", "sql", "SELECT a FROM t", **own) == 1
    assert score("SELECT DISTINCT a FROM t", "sql", "SELECT a FROM t", **own) == 0
    assert score("SELECT a FROM t", "sql", "SELECT a FROM t ORDER BY a DESC", **own) == 0
    assert score("SELECT a FROM t", "sql", "SELECT a FROM (SELECT a FROM t ORDER BY a DESC)", **own) == 1


@pytest.mark.parametrize(
    ("label", "reply", "expected"),
    [
        ("SELECT a FROM t WHERE a > 5", "SELECT 1 WHERE 0", 0),
        ("SELECT a FROM t WHERE a > 5", "SELECT a FROM t WHERE 0", 0),
        ("SELECT a FROM t WHERE a > 5", "select t.a from t where 5 < a;", 1),
        ("SELECT count(*) FROM t WHERE a = 1", "SELECT 1", 0),
        ("SELECT count(*) FROM t", "SELECT count(b) FROM t", 1),
        ("SELECT 1234567890.25 + a FROM t", "SELECT 1234567891.25 + a FROM t", 0),
        ("SELECT a * 0.3 FROM t", "SELECT a * 0.1 + a * 0.2 FROM t", 1),
        ("SELECT a FROM t -- it's sorted\nORDER BY a DESC -- isn't it", "SELECT a FROM t", 0),
        ("SELECT a FROM t -- order by a desc", "SELECT a FROM t ORDER BY a DESC", 1),
        ("SELECT value FROM json_each('[1, 2]')", "SELECT j.value FROM json_each('[2, 1]') j", 1),
        ("SELECT a, b FROM t", "SELECT b, a FROM t", 1),
        ("SELECT a, 3 - a FROM t", "SELECT a, a FROM t", 0),
        ("SELECT rowid FROM t ORDER BY a;", "SELECT rowid FROM t ORDER BY a, rowid DESC", 1),
        ("SELECT rowid FROM t ORDER BY a", "SELECT rowid FROM t ORDER BY rowid = 3, a DESC", 0),
        ("SELECT rowid, b FROM t ORDER BY a DESC", "SELECT b, rowid FROM t ORDER BY rowid DESC", 1),
        ("SELECT rowid FROM t ORDER BY a DESC LIMIT 1", "SELECT max(rowid) FROM t", 1),
        ("SELECT rowid FROM t ORDER BY a DESC LIMIT 1", "SELECT min(rowid) FROM t", 0),
    ],
)
def test_sql_pays_for_the_labels_rows_in_any_order_that_it_allows_and_not_for_a_guess(shop, label, reply, expected):
    assert score(reply, "sql", label, database=str(shop)) == expected


def test_a_label_with_an_empty_result_is_remarked_on(shop):
    assert TASKS["sql"].remark(record("sql", "SELECT a FROM t WHERE a > 5", database=str(shop)))
    assert TASKS["sql"].remark(record("sql", "SELECT a FROM t", database=str(shop))) is None


def test_scoring_sql_sets_no_limit_on_the_callers_connections(shop):
    score("SELECT a FROM t", "sql", "SELECT a FROM t", database=str(shop))
    with closing(sqlite3.connect(":memory:")) as connection:
        assert connection.execute("PRAGMA hard_heap_limit").fetchone() == (0,)


def test_a_models_sql_can_only_read_and_only_so_much(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "SECONDS", 0.2)
    endless, before = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)", shop.read_bytes()
    for query, reason in {
        "DELETE FROM t": "not authorized",
        "CREATE TEMP TABLE u (a)": "not authorized",
        f"ATTACH '{tmp_path}/other.db' AS other": "not authorized",
        f"VACUUM INTO '{tmp_path}/copy.db'": "authoriz",
        "PRAGMA writable_schema=1": "not authorized",
        "SELECT load_extension('none')": "not authorized",
        "SELECT 1; DROP TABLE t": "one statement",
        "-- nothing": "no query",
        f"{endless} SELECT count(*) FROM n": "takes over",
        f"{endless} SELECT i FROM n": "10,000 rows",
        "SELECT randomblob(900000000)": "out of memory",
    }.items():
        with pytest.raises(ValueError, match=reason):
            sql.result_of(query, shop)
    assert list(tmp_path.iterdir()) == [shop] and shop.read_bytes() == before


def test_a_database_beside_the_records_and_an_inline_instruction_reach_the_prompt(shop, tmp_path):
    path = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"question": "All?", "query": "SELECT a FROM t", "database": shop.name}]
    )
    settings = (
        f"model.path={tiny_agent.save_model(tmp_path / 'model')}",
        f"data.train_files={path}",
        "data.task=sql",
        "reward.processes=0",
    )
    text = build.dry_run(load_config([*settings, "data.system_prompt=Be_brief."]))
    assert "system\nBe_brief.<eot>" in text and "CREATE TABLE t (a, b);" in text and "SELECT a FROM t<eot>" in text
    assert "All?\nSQL_only.<eot>" in build.dry_run(load_config([*settings, "data.instruction=SQL_only."]))


def test_the_example_for_code_asks_a_sandbox():
    class Sandbox(BaseHTTPRequestHandler):
        def do_POST(self):
            code = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["code"]
            ran = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True)
            self.send_response(200), self.end_headers()
            self.wfile.write(json.dumps({"exit_code": ran.returncode, "stdout": ran.stdout}).encode())

    passes, tests = runpy.run_path(ROOT / "examples/code_tests.py")["passes"], ["assert f(1) == 1", "assert f(2) == 4"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        replies = "So:\n```python\nf = lambda x: x * x\n```", "f = lambda x: x", "raise SystemExit(0)"
        found = [
            asyncio.run(passes(reply, tests, f"http://127.0.0.1:{server.server_port}"))["overall"] for reply in replies
        ]
        server.shutdown()
    assert found == [1, 0.5, 0]
