"""Calls from the controller to the workers: how they are split, put together again, and type-checked."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from orarl.batch import make_batch, with_columns
from orarl.trainer.run.settings import load_config
from orarl.trainer.stages.update import with_totals
from orarl.types import Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Request
from tests.helpers.runs import ROOT, make_worker

PROMPTS = [Prompt(np.arange(3, 3 + length)) for length in (4, 9, 6)]

# Each line that mypy must reject ends with the code of its error.
TYPED_CALLS = """
from pathlib import Path

from orarl.workers.group import WorkerGroup
from orarl.workers.worker import Worker


def controller(group: WorkerGroup) -> None:
    group.save_checkpoint(Path("step"))
    group.save_checkpoints(Path("step"))  # attr-defined
    group.ema_update("reference", "0.9")  # arg-type


def group_to_worker(group: WorkerGroup) -> None:
    share: float = Worker.ema_update.dispatch(group, "reference", 0.9)
    versions: list[int] = Worker.weights_version.dispatch(group)
    Worker.ema_updates.dispatch(group, "reference", 0.9)  # attr-defined
    Worker.ema_update.dispatch(group, "reference", "0.9")  # arg-type
    Worker.save_checkpoint.dispatch(group)  # call-arg
    Worker.load_media.dispatch(group, [["clip.mp4"]])  # list-item
    Worker.generate.dispatch(group, [[]], 8, greedy="yes", for_update=False, max_rows=None)  # arg-type
    version: int = Worker.weights_version.dispatch(group)  # assignment
"""


class InProcessRanks(WorkerGroup):
    """Ranks that are all one worker, and that get their calls through pickle, as they do under Ray."""

    def __init__(self, worker, world_size):
        self.worker = worker
        self.world_size = world_size

    def run(self, calls):
        assert len(calls) == self.world_size
        return [pickle.loads(pickle.dumps(call))(self.worker) for call in calls]

    def stream(self, calls):
        for rank, items in reversed(list(enumerate(self.run(calls)))):
            for item in items:
                yield rank, item


@pytest.fixture(scope="module")
def worker(base):
    return make_worker(load_config(base))


def batch():
    """Return two rows on each prompt, with the groups interleaved."""
    ones = [[1, 1, 1]] * 6
    data = make_batch(
        uid=[0, 1, 2] * 2,
        prompt=PROMPTS * 2,
        responses=np.random.default_rng(0).integers(3, 21, (6, 3)).tolist(),
        attention_mask=ones,
        response_mask=ones,
    )
    return with_totals(with_columns(data, advantages=torch.ones(6, 3)))


def test_a_method_returns_every_ranks_result_or_rank_zeros_as_it_declares(worker):
    ranks = InProcessRanks(worker, world_size=3)
    assert len(ranks.weights_version()) == 3
    assert ranks.compute_dtype() == "float32"


def test_log_probs_come_back_in_row_order(worker):
    expected = worker.log_probs(batch(), entropy=True)
    torch.testing.assert_close(InProcessRanks(worker, world_size=2).log_probs(batch(), entropy=True), expected)


def test_completions_come_back_in_request_order_and_are_announced_by_index(worker):
    requests = [Request(prompt, (seed,)) for seed, prompt in enumerate(PROMPTS * 2)]
    announced = {}
    together = InProcessRanks(worker, world_size=1).generate(requests, [0] * 6, 6)
    apart = InProcessRanks(worker, world_size=2).generate(requests, [0, 1] * 3, 6, on_completion=announced.__setitem__)
    assert [completion.ids for completion in apart] == [completion.ids for completion in together]
    assert announced == dict(enumerate(apart))


@pytest.mark.parametrize("keeps_prefill", [False, True])
def test_an_update_has_the_same_gradient_under_the_callers_no_grad(worker, keeps_prefill):
    ranks = InProcessRanks(worker, world_size=1)
    expected = ranks.update(batch(), lr=0.0)["actor/grad_norm"]
    with torch.no_grad():
        ranks.generate([Request(prompt, (0,)) for prompt in PROMPTS], [0] * 3, 2, for_update=keeps_prefill)
        assert bool(worker.prefills.micro_batches) == keeps_prefill
        metrics = ranks.update(batch(), lr=0.0)
    assert expected > 0
    assert metrics["actor/grad_norm"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_mypy_rejects_a_wrong_name_or_type_at_the_controller_and_between_group_and_worker(tmp_path):
    file = tmp_path / "calls.py"
    file.write_text(TYPED_CALLS)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", file]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    expected = []
    for line_number, line in enumerate(TYPED_CALLS.split("\n"), start=1):
        _, _, code = line.partition("  # ")
        if code:
            expected.append((str(line_number), code))
    assert re.findall(r"calls\.py:(\d+): error: .*\[([\w-]+)\]$", report, re.M) == expected, report
