from dataclasses import replace

import numpy as np
import pytest

from orarl.config.loading import load_config
from orarl.trainer import build, record_store
from orarl.trainer.dataset.examples import ExampleBuilder, TrainingSet
from orarl.trainer.run.fingerprint import tokens_fingerprint as fingerprint
from orarl.types import Example, Oracle, Prompt, Record
from tests.helpers import tiny


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Of every three records one is dropped, and one loses its oracle. They span several chunks."""
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path))
    monkeypatch.setattr(record_store, "CHUNK", 4)
    written = [
        Example(Record(f"a row {n}", "?", n, "math"), Prompt(ids := np.arange(n + 1, dtype=np.int32)), Oracle("!", ids))
        for n in range(10)
    ]
    kept = [replace(own, oracle=None) if n % 3 == 1 else own for n, own in enumerate(written) if n % 3]
    training = TrainingSet(kept, written, max_new_tokens=7)
    record_store.store("key", record_store.Prepared(training, {"classes": ["a"]}, []))
    return training


def test_a_kept_set_comes_back_as_it_was(stored):
    training, fields, _ = record_store.load("key")
    assert fields == {"classes": ["a"]} and training.max_new_tokens == 7
    assert fingerprint(training.examples) == fingerprint(stored.examples)
    assert fingerprint(training.written) == fingerprint(stored.written)
    assert training.examples[1] is training.written[2] and training.examples[0].prompt is training.written[1].prompt


def test_a_file_that_is_cut_short_anywhere_is_not_used(stored, tmp_path):
    whole = (path := tmp_path / "records" / "orarl-key.pickle").read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert record_store.load("key") is None


def test_only_our_files_are_pruned_and_only_their_owner_can_read_them(stored, tmp_path):
    (theirs := tmp_path / "records" / f"{'0' * 32}.pickle").write_text("mine")
    for key in "abcd":
        record_store.store(key, record_store.Prepared(stored, {}, []))
    assert theirs.exists()
    assert [path.stat().st_mode & 0o777 for path in theirs.parent.glob("orarl-*")] == [0o600] * record_store.KEPT


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Make every set large enough to keep, and return a list that grows each time that one is written."""
    monkeypatch.setattr(record_store, "LEAST_BYTES", 0)
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path / "cache"))
    calls, write = [], ExampleBuilder.write
    monkeypatch.setattr(ExampleBuilder, "write", lambda *given: calls.append(1) or write(*given))
    return calls


def training_set(*overrides):
    with build.planned(load_config(overrides)) as plan:
        return plan.training


def test_a_set_is_written_once_and_again_when_what_decides_it_changes(base, writes, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.rows(20))
    first, second = (training_set(*base, f"data.train_files={path}", f"trainer.save_every={n}") for n in (1, 2))
    assert fingerprint(first.examples) == fingerprint(second.examples)
    assert len(writes) == 1
    path.write_text(path.read_text().replace("cat", "dog"))
    training_set(*base, f"data.train_files={path}")
    training_set(*base, f"data.train_files={path}", "data.instruction=say")
    assert len(writes) == 3


def test_the_first_resume_uses_the_set_from_which_the_run_chose_its_settings(train, writes, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": ["cat", "dog"][n % 2]} for n, row in enumerate(tiny.rows())]
    data = f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}", "data.val_files=null"
    for steps in (1, 2):
        unset = "data.task=classification", "rollout.max_new_tokens=null"
        run = train(*data, *unset, "algorithm=sft", f"trainer.steps={steps}", folder="run")
    assert run.marker()["kept"].keys() == {"data.fields", "rollout.max_new_tokens"}
    assert len(writes) == 1


JUDGE = """import os
def score(response, answer, number):
    if number < int(os.environ["FAILURES"]):
        raise ConnectionError
    return float(response == answer)
"""


def test_oracles_on_which_a_reward_failed_are_scored_again(base, writes, tmp_path, monkeypatch):
    rows = tiny.write_jsonl(tmp_path / "a.jsonl", [row | {"number": n} for n, row in enumerate(tiny.rows(10))])
    (tmp_path / "judge.py").write_text(JUDGE)
    settings = f"data.train_files={rows}", "data.val_files=null", f"reward.function={tmp_path}/judge.py:score"
    oracles = []
    for failures in (4, 0):
        monkeypatch.setenv("FAILURES", str(failures))
        oracles.append(sum(bool(example.oracle) for example in training_set(*base, *settings).examples))
    assert oracles == [6, 10]
    assert len(writes) == 1


TASK = """from pathlib import Path
from orarl.tasks import Task
class Mine(Task):
    def instruct(self, record):
        return Path(__file__).with_name("instruction.txt").read_text()
    def score(self, response, record):
        return {"overall": float(response == record.answer)}
"""


def test_prompts_that_a_users_task_words_are_never_kept(base, writes, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "say", "answer": "cat"}] * 4)
    (tmp_path / "task.py").write_text(TASK)
    for instruction in ("red", "blue"):
        (tmp_path / "instruction.txt").write_text(instruction)
        settings = f"data.train_files={rows}", "data.val_files=null", f"data.task={tmp_path}/task.py:Mine"
        assert instruction in training_set(*base, *settings, "algorithm=grpo").examples[0].record.added
