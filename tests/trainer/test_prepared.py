from dataclasses import replace

import numpy as np
import pytest

from orarl.trainer import prepared
from orarl.trainer.dataset import TrainingSet
from orarl.trainer.identity import tokens_fingerprint as fingerprint
from orarl.types import Example, Oracle, Prompt, Record


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Of every three records one is dropped, and one loses its oracle. They span several chunks."""
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path))
    monkeypatch.setattr(prepared, "CHUNK", 4)
    written = [
        Example(Record(f"a row {n}", "?", n, "math"), Prompt(ids := np.arange(n + 1, dtype=np.int32)), Oracle("!", ids))
        for n in range(10)
    ]
    kept = [replace(own, oracle=None) if n % 3 == 1 else own for n, own in enumerate(written) if n % 3]
    prepared.store("key", ({"data.fields": {}}, training := TrainingSet(kept, written, max_new_tokens=7)))
    return training


def test_a_kept_set_comes_back_as_it_was(stored):
    settings, training = prepared.load("key")
    assert settings == {"data.fields": {}} and training.max_new_tokens == 7
    assert fingerprint(training.examples) == fingerprint(stored.examples)
    assert fingerprint(training.written) == fingerprint(stored.written)
    assert training.examples[1] is training.written[2] and training.examples[0].prompt is training.written[1].prompt


def test_a_file_that_is_cut_short_anywhere_is_not_used(stored, tmp_path):
    whole = (path := tmp_path / "records" / "orarl-key.pickle").read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert prepared.load("key") is None
