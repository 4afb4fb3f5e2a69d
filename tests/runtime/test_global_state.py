"""What a Python call changes in the caller's process, and what it puts back."""

import logging
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

from orarl import plugins
from orarl.runtime.global_state import preserve_global_state, preserve_random_state


@pytest.fixture(autouse=True)
def _variables_are_restored(monkeypatch):
    for name in ("SET_BY_US", "SET_BY_USER", "SET_BY_BOTH"):
        monkeypatch.setenv(name, "before")


def global_state():
    root = logging.getLogger()
    return {
        "environment": dict(os.environ),
        "sys.path": list(sys.path),
        "log handlers": list(root.handlers),
        "log level": logging.getLogger("huggingface_hub").level,
        "signal handler": signal.getsignal(signal.SIGUSR1),
        "threads": torch.get_num_threads(),
    }


def test_every_change_is_undone_even_after_an_error():
    before = global_state()
    with pytest.raises(ZeroDivisionError), preserve_global_state():
        os.environ["ADDED_BY_US"] = "new"
        os.environ["SET_BY_US"] = "new"
        del os.environ["SET_BY_BOTH"]
        sys.path.append("ours")
        logging.getLogger().addHandler(logging.NullHandler())
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        torch.set_num_threads(2)
        raise ZeroDivisionError
    assert global_state() == before


def test_the_users_changes_after_the_setup_stay(monkeypatch):
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    users_handler = logging.NullHandler()
    with preserve_global_state() as end_setup:
        os.environ.update(SET_BY_US="ours", SET_BY_BOTH="ours")
        sys.path.append("ours")
        root.addHandler(logging.NullHandler())
        end_setup()
        os.environ.update(SET_BY_USER="theirs", SET_BY_BOTH="theirs")
        sys.path.append("theirs")
        root.addHandler(users_handler)
        torch.set_num_threads(2)
    assert os.environ["SET_BY_US"] == "before"
    assert os.environ["SET_BY_USER"] == "theirs"
    assert os.environ["SET_BY_BOTH"] == "theirs"
    assert "ours" not in sys.path
    assert "theirs" in sys.path
    assert root.handlers == [users_handler]
    assert torch.get_num_threads() == 2


def test_draws_inside_do_not_advance_the_callers_generators():
    def draw():
        return random.random(), np.random.random(), torch.rand(()).item()

    with preserve_random_state():
        inside = draw()
    assert draw() == inside


def test_gradients_stay_as_the_caller_set_them():
    with torch.no_grad(), preserve_global_state(), preserve_random_state():
        assert not torch.is_grad_enabled()


def test_a_cache_of_users_code_holds_until_it_is_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_cache_clearers", [])
    file = tmp_path / "part.py"

    @plugins.cache_user_code
    def load():
        return plugins.load(f"{file}:version", "key")

    file.write_text("def version(): return 1")
    assert load()() == 1
    file.write_text("def version(): return 2")
    assert load()() == 1
    plugins.forget_user_code()
    assert load()() == 2
