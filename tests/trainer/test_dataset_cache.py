"""A large training set is kept for the next start, and is used only while nothing that decides it has changed."""

import os
import stat
from dataclasses import replace

import diskcache
import numpy as np
import pytest

from orarl.trainer.build import prepare_run
from orarl.trainer.dataset import cache
from orarl.trainer.dataset.examples import ExampleBuilder
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.run.fingerprint import tokens_fingerprint
from orarl.trainer.run.settings import load_config
from orarl.types import Example, Oracle, Prompt, Record
from tests.helpers import tiny

FAILING_REWARD = """import os
def score(response, answer, number):
    if number < int(os.environ["FAILURES"]):
        raise ConnectionError
    return float(response == answer)
"""
TASK_THAT_READS_A_FILE = """from pathlib import Path
from orarl.tasks import Task
class Mine(Task):
    def instruct(self, record):
        return Path(__file__).with_name("instruction.txt").read_text()
    def score(self, response, record):
        return {"overall": float(response == record.answer)}
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch, _private_media_cache):
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def stored(monkeypatch):
    """Store a set under "key". Of every three records one is dropped and one loses its oracle, over several chunks."""
    monkeypatch.setattr(cache, "EXAMPLES_PER_PICKLE", 4)
    training = TrainingSet(max_new_tokens=7)
    for index in range(10):
        ids = np.arange(index + 1, dtype=np.int32)
        example = Example(Record(f"a row {index}", "?", index, "math"), Prompt(ids), Oracle("!", ids))
        training.written.append(example)
        if index % 3 == 1:
            training.examples.append(replace(example, oracle=None))
        elif index % 3 == 2:
            training.examples.append(example)
    cached = cache.CachedSet(training, {"classes": ["a"]}, [])
    cache.store_set("key", cached)
    return cached


def test_a_stored_set_comes_back_as_it_was(stored):
    loaded = cache.load_set("key")
    assert loaded.fields == {"classes": ["a"]}
    assert loaded.training.max_new_tokens == 7
    assert tokens_fingerprint(loaded.training.examples) == tokens_fingerprint(stored.training.examples)
    assert tokens_fingerprint(loaded.training.written) == tokens_fingerprint(stored.training.written)


def test_loaded_examples_share_their_objects_with_the_written_ones(stored):
    training = cache.load_set("key").training
    assert training.examples[1] is training.written[2]
    assert training.examples[0].prompt is training.written[1].prompt


def test_a_file_that_is_cut_short_is_not_used(stored):
    (path,) = cache.sets_folder().rglob("*.val")
    content = path.read_bytes()
    # The last three cuts are inside the closing empty chunk, before it, and inside the last chunk of examples.
    for size in [*range(0, len(content), 97), len(content) - 1, len(content) - 5, len(content) - 6]:
        path.write_bytes(content[:size])
        assert cache.load_set("key") is None


def test_the_least_recently_used_set_is_evicted(stored):
    cache.store_set("second", stored)
    cache.store_set("third", stored)
    cache.load_set("key")
    cache.store_set("fourth", stored)
    found = [key for key in ("key", "second", "third", "fourth") if cache.load_set(key)]
    assert found == ["key", "third", "fourth"]
    assert len(list(cache.sets_folder().rglob("*.val"))) == cache.MAX_CACHED_SETS


def test_eviction_leaves_other_files_alone(stored):
    other = cache.sets_folder() / "notes.txt"
    other.write_text("mine")
    for key in "abcd":
        cache.store_set(key, stored)
    assert other.exists()


def test_only_the_user_can_read_the_cache(stored):
    assert stat.S_IMODE(cache.sets_folder().stat().st_mode) == 0o700


def test_a_folder_of_another_user_is_neither_read_nor_written(stored, monkeypatch, caplog):
    folder = cache.sets_folder()
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    folder.rename(cache.sets_folder())
    assert cache.load_set("key") is None
    cache.store_set("new", stored)
    assert str(cache.sets_folder()) in caplog.text


def test_a_file_of_another_user_is_not_read(stored, monkeypatch):
    fstat = os.fstat

    def fstat_with_another_owner(descriptor):
        fields = list(fstat(descriptor))
        fields[stat.ST_UID] += 1
        return os.stat_result(fields)

    monkeypatch.setattr(os, "fstat", fstat_with_another_owner)
    assert cache.load_set("key") is None


def test_a_pickle_in_the_database_is_not_loaded(stored):
    with diskcache.Cache(cache.sets_folder(), size_limit=2**30) as plain_cache:
        plain_cache["key"] = ["a list, which diskcache pickles"]
    assert cache.load_set("key") is None


def test_a_damaged_database_only_warns(stored, caplog):
    (cache.sets_folder() / "cache.db").write_bytes(b"not a database" * 100)
    assert cache.load_set("key") is None
    cache.store_set("key", stored)
    assert str(cache.sets_folder()) in caplog.text


@pytest.fixture
def writes(monkeypatch):
    """Make every set large enough to keep, and return a list that grows each time that one is tokenised."""
    monkeypatch.setattr(cache, "MIN_DATA_BYTES", 0)
    calls = []
    write = ExampleBuilder.write

    def counted_write(builder, records, media):
        calls.append(len(records))
        return write(builder, records, media)

    monkeypatch.setattr(ExampleBuilder, "write", counted_write)
    return calls


def training_set(*overrides):
    with prepare_run(load_config(overrides)) as prepared:
        return prepared.training


def test_a_small_set_is_not_kept(base):
    training_set(*base)
    assert not cache.sets_folder().exists()


def test_a_set_is_tokenised_once_and_again_when_what_decides_it_changes(base, writes, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.rows(20))
    settings = [*base, f"data.train_files={path}"]
    first = training_set(*settings, "trainer.save_every=1")
    second = training_set(*settings, "trainer.save_every=2")
    assert tokens_fingerprint(first.examples) == tokens_fingerprint(second.examples)
    assert len(writes) == 1

    path.write_text(path.read_text().replace("cat", "dog"))
    training_set(*settings)
    assert len(writes) == 2

    training_set(*settings, "data.instruction=say")
    assert len(writes) == 3


def test_the_first_resume_uses_the_set_from_which_the_run_derived_its_settings(train, writes, tmp_path):
    rows = [{"prompt": row["prompt"], "answer": ["cat", "dog"][index % 2]} for index, row in enumerate(tiny.rows())]
    settings = [
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}",
        "data.val_files=null",
        "data.task=classification",
        "rollout.max_new_tokens=null",
        "algorithm=sft",
    ]
    train(*settings, "trainer.steps=1", folder="run")
    run = train(*settings, "trainer.steps=2", folder="run")
    derived = run.settings(["data.fields", "rollout.max_new_tokens"])
    assert derived == {"data.fields": {"classes": ["cat", "dog"]}, "rollout.max_new_tokens": 8}
    assert len(writes) == 1


def test_oracles_on_which_a_reward_failed_are_scored_again(base, writes, tmp_path, monkeypatch):
    rows = [row | {"number": index} for index, row in enumerate(tiny.rows(10))]
    (tmp_path / "judge.py").write_text(FAILING_REWARD)
    settings = [
        f"data.train_files={tiny.write_jsonl(tmp_path / 'a.jsonl', rows)}",
        "data.val_files=null",
        f"reward.function={tmp_path}/judge.py:score",
    ]
    num_oracles = []
    for failures in (4, 0):
        monkeypatch.setenv("FAILURES", str(failures))
        examples = training_set(*base, *settings).examples
        num_oracles.append(sum(example.oracle is not None for example in examples))
    assert num_oracles == [6, 10]
    assert len(writes) == 1


def test_prompts_that_a_users_task_words_are_never_kept(base, writes, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "say", "answer": "cat"}] * 4)
    (tmp_path / "task.py").write_text(TASK_THAT_READS_A_FILE)
    settings = [f"data.train_files={path}", "data.val_files=null", f"data.task={tmp_path}/task.py:Mine"]
    for instruction in ("red", "blue"):
        (tmp_path / "instruction.txt").write_text(instruction)
        training = training_set(*base, *settings, "algorithm=grpo")
        assert instruction in training.examples[0].record.added_text
