import functools
import gc
import importlib.util
import itertools
import json
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from orarl.config.loading import load_config
from tests import tiny

ROOT = Path(__file__).parents[1]
USER_CODE = ROOT / "tests" / "user_code.py"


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
    monkeypatch.setattr("orarl.runtime.redaction._known", set())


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
    from orarl.trainer import build

    names = map(str, itertools.count())

    def run(*overrides, folder=None):
        return build.train(load_config([*base, f"trainer.output_dir={tmp_path / (folder or next(names))}", *overrides]))

    return run


@pytest.fixture(scope="session")
def real_data():
    if "ORARL_DATA" not in os.environ:
        pytest.skip("ORARL_DATA is not set; docs/performance.md says where the data is from")
    return Path(os.environ["ORARL_DATA"])


def rewards(*names):
    """The override for these functions of user_rewards.py."""
    references = (name if name == "task" else f"{ROOT}/tests/user_rewards.py:{name}" for name in names)
    return f"reward.function=[{','.join(references)}]"


@functools.cache
def script(name):
    """A file of scripts/, as a module."""
    spec = importlib.util.spec_from_file_location(Path(name).stem, ROOT / "scripts" / name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def make_worker(config, max_tokens=2000):
    """One rank, as a run with this config would have it."""
    from orarl.trainer import build
    from orarl.workers.worker import Worker

    with build.planned(config) as plan:
        setup = build.worker_setup(plan.config, plan.step.context.files, plan.training.examples, {}, plan.step)
        return Worker(replace(setup, max_tokens=max_tokens))


def series(run, key):
    return [row[key] for row in run.history() if key in row]


def weights(run):
    return load_file(run.path / "model" / "model.safetensors")


def groups(run):
    files = sorted(run.path.glob("samples/train_*"))
    return [json.loads(line) for path in files for line in path.read_text().splitlines()]


def responses(run):
    return [(group["row"], [row["response"] for row in group["rows"]]) for group in groups(run)]


def untimed(run):
    timed = "time/", "perf/", "add_strategy_time"
    return [{key: value for key, value in row.items() if not key.startswith(timed)} for row in run.history()]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def assert_same_training(first, second):
    """Equal up to the order of float32 sums."""
    assert responses(first) == responses(second)
    assert series(first, "actor/grad_norm") == pytest.approx(series(second, "actor/grad_norm"), rel=1e-3)
    assert series(first, "actor/loss") == pytest.approx(series(second, "actor/loss"), rel=1e-3, abs=1e-5)
    assert min(series(first, "actor/grad_norm")) > 0
    ours, theirs = weights(first), weights(second)
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)
    assert torch.cat([(ours[name] - theirs[name]).abs().flatten() for name in ours]).mean() < 5e-5
