"""Code that is passed as an object counts by its whole pickle."""

import functools
import importlib
import re
import sys
import threading

import pytest

from orarl.trainer.run.pickles import pickle_digest

NOTEBOOK_CELL = """class Reward:
    words = set(WORDS)
    def __call__(self, text):
        return text in self.words
"""


def closure_over(value):
    return lambda response: response in value


def cached_closure_over(value):
    return functools.cache(closure_over(value))


def class_with(value):
    return type("Reward", (), {"accepted": value})


def instance_with(value):
    return class_with(value)()


@pytest.mark.parametrize("make", [closure_over, cached_closure_over, class_with, instance_with])
@pytest.mark.parametrize(
    ("first", "second"),
    [(("yes", "y"), ("no", "n")), ({"a": [1]}, {"a": [2]}), (re.compile("a"), re.compile("b")), ({"a"}, {"b"})],
)
def test_an_object_counts_with_every_value_that_it_reads(make, first, second):
    assert pickle_digest(make(first)) == pickle_digest(make(first))
    assert pickle_digest(make(first)) != pickle_digest(make(second))


def test_an_object_that_cannot_be_pickled_equals_no_other():
    reward = closure_over([threading.Lock()])
    assert pickle_digest(reward) != pickle_digest(reward)


@pytest.mark.parametrize("client", ["None", "threading.Lock()"])
def test_an_imported_function_counts_with_its_code(client, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def digest_with(factor):
        source = f"import threading\nCLIENT = {client}\ndef score(response):\n    return CLIENT or {factor}\n"
        (tmp_path / "imported_reward.py").write_text(source)
        digest = pickle_digest(importlib.import_module("imported_reward").score)
        del sys.modules["imported_reward"]
        return digest

    original = digest_with(1)
    assert digest_with(1) == original
    assert digest_with(20) != original


def test_a_notebooks_cell_has_one_pickle_in_every_kernel():
    def digest_in(kernel, words):
        namespace = {"__name__": "__main__", "WORDS": words}
        exec(compile(NOTEBOOK_CELL, f"/tmp/ipykernel_{kernel}/cell.py", "exec"), namespace)
        return pickle_digest(namespace["Reward"]())

    words = [str(number) for number in range(50)]
    assert digest_in(1, words) == digest_in(2, words[::-1])
