"""Start runs of tiny models, read their folders, and compare them."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
USER_CODE = ROOT / "tests" / "user_code.py"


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
    from orarl.trainer.build import prepare_run
    from orarl.workers.worker import Worker

    with prepare_run(config) as prepared:
        return Worker(replace(prepared.worker_config(), max_tokens=max_tokens))


def start_alone(arguments, **environment):
    """As a shell starts a job: in a process group of its own."""
    command, environment = [sys.executable, "-m", "orarl.main", *arguments], os.environ | environment
    return subprocess.Popen(command, start_new_session=True, env=environment | {"OMP_NUM_THREADS": "1"})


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
