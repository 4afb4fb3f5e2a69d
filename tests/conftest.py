import gc
import itertools
import logging
import os
import sys
from pathlib import Path

import pytest
import torch

from orarl.trainer.run.settings import load_config
from tests.helpers import tiny


def pytest_configure(config):
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that they take the same path on every machine


@pytest.fixture(autouse=True)
def _one_thread_and_captured_logs(monkeypatch, caplog):
    torch.set_num_threads(1)  # tiny tensors gain nothing from more
    monkeypatch.setattr(logging.getLogger("orarl"), "propagate", True)
    caplog.set_level(logging.INFO, "orarl")


@pytest.fixture(autouse=True)
def _private_media_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ORARL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def _no_wait_for_a_reward_and_no_secrets_of_earlier_tests(monkeypatch):
    monkeypatch.setattr("orarl.workers.rewards.pool.FIRST_WAIT_S", 0)
    monkeypatch.setattr("orarl.redaction._known", set())


@pytest.fixture(autouse=True)
def _users_code_is_found_anew(monkeypatch):
    """Many tests have a module of the same name, each in its own folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("orarl.plugins._checked", set())


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_searched_for_garbage():
    """Every job ends with a collection, which would take a quarter of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def base(tmp_path_factory, model_dir):
    """Overrides for a run of a tiny model on 12 rows: 3 steps an epoch."""
    data = tmp_path_factory.mktemp("data")
    return [
        f"model.path={model_dir}",
        "model.dtype=float32",
        "algorithm=orarl",
        "trainer.export=last",
        "validation.allow_overlap=true",
        f"data.train_files={tiny.write_jsonl(data / 'train.jsonl', tiny.rows())}",
        f"data.val_files={tiny.write_jsonl(data / 'val.jsonl', tiny.rows(7))}",
        "rollout.max_new_tokens=6",
        "reward.processes=0",
        "actor.lr=1e-2",
        "trainer.steps=3",
    ]


@pytest.fixture
def train(base, tmp_path):
    """Train in this process, and return the run folder."""
    from orarl.trainer import trainer

    names = map(str, itertools.count())

    def run(*overrides, folder=None):
        return trainer.train(
            load_config([*base, f"trainer.output_dir={tmp_path / (folder or next(names))}", *overrides])
        )

    return run


@pytest.fixture(scope="session")
def real_data():
    if "ORARL_DATA" not in os.environ:
        pytest.skip("ORARL_DATA is not set; docs/performance.md says where the data is from")
    return Path(os.environ["ORARL_DATA"])
