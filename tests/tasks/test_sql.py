"""The reward for a SQL query, and what a query may do."""

import sqlite3
from contextlib import closing

import pytest

from orarl.tasks import get_task, sql
from orarl.trainer.dry_run import describe_run
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny, tiny_agent
from tests.helpers.scoring import reward_of, task_record

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def shop(tmp_path):
    """A database whose name must be escaped in a URI."""
    path = tmp_path / "shop #1?.db"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript("CREATE TABLE t (a, b); INSERT INTO t VALUES (1, 'x'), (2, 'y'), (2, 'y')")
    return path


@pytest.mark.parametrize(
    ("label", "response", "expected"),
    [
        ("SELECT a FROM t", "```sql\nselect a * 1.0 from t order by a desc;\n```", 1),
        ("SELECT a FROM t", "SELECT DISTINCT a FROM t", 0),
        ("SELECT a FROM t ORDER BY a DESC", "SELECT a FROM t", 0),
        ("SELECT a FROM (SELECT a FROM t ORDER BY a DESC)", "SELECT a FROM t", 1),
    ],
)
def test_results_are_compared_and_not_queries(shop, label, response, expected):
    assert reward_of("sql", response, label, database=str(shop)) == expected


@pytest.mark.parametrize(
    ("label", "response", "expected"),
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
def test_the_labels_rows_pay_in_any_order_that_it_allows_and_a_guess_does_not(shop, label, response, expected):
    assert reward_of("sql", response, label, database=str(shop)) == expected


def test_only_a_label_with_an_empty_result_is_remarked_on(shop):
    task = get_task("sql")
    assert task.remark(task_record("sql", "SELECT a FROM t WHERE a > 5", database=str(shop)))
    assert task.remark(task_record("sql", "SELECT a FROM t", database=str(shop))) is None


def test_scoring_sets_no_limit_on_the_callers_connections(shop):
    reward_of("sql", "SELECT a FROM t", "SELECT a FROM t", database=str(shop))
    with closing(sqlite3.connect(":memory:")) as connection:
        assert connection.execute("PRAGMA hard_heap_limit").fetchone() == (0,)


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("DELETE FROM t", "not authorized"),
        ("CREATE TEMP TABLE u (a)", "not authorized"),
        ("ATTACH '{folder}/other.db' AS other", "not authorized"),
        ("VACUUM INTO '{folder}/copy.db'", "authoriz"),
        ("PRAGMA writable_schema=1", "not authorized"),
        ("SELECT load_extension('none')", "not authorized"),
        ("SELECT 1; DROP TABLE t", "one statement"),
        ("-- nothing", "no query"),
        (f"{ENDLESS} SELECT count(*) FROM n", "0.2 s"),
        (f"{ENDLESS} SELECT i FROM n", "10,000 rows"),
        ("SELECT randomblob(900000000)", "out of memory"),
    ],
)
def test_a_query_can_only_read_and_only_so_much(shop, tmp_path, monkeypatch, query, reason):
    monkeypatch.setattr(sql, "TIMEOUT_S", 0.2)
    content = shop.read_bytes()
    with pytest.raises(ValueError, match=reason):
        sql.execute(query.format(folder=tmp_path), shop)
    assert list(tmp_path.iterdir()) == [shop]
    assert shop.read_bytes() == content


def test_a_database_beside_the_records_and_an_inline_instruction_reach_the_prompt(shop, tmp_path):
    row = {"question": "All?", "query": "SELECT a FROM t", "database": shop.name}
    settings = [
        f"model.path={tiny_agent.save_model(tmp_path / 'model')}",
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', [row])}",
        "data.task=sql",
        "reward.processes=0",
    ]
    with_system_prompt = describe_run(load_config([*settings, "data.system_prompt=Be_brief."]))
    assert "system\nBe_brief.<eot>" in with_system_prompt
    assert "CREATE TABLE t (a, b);" in with_system_prompt
    assert "SELECT a FROM t<eot>" in with_system_prompt

    with_instruction = describe_run(load_config([*settings, "data.instruction=SQL_only."]))
    assert "All?\nSQL_only.<eot>" in with_instruction
