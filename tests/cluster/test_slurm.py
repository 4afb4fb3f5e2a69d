"""The sbatch files, on a SLURM cluster of two nodes with one CPU each."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers.cluster import environment_without_ray_token, slow_steps
from tests.helpers.runs import ROOT, assert_same_training, series

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("sbatch") and "SLURM_CONF" in os.environ), reason="needs a test cluster"),
]
SLOW_STEPS = slow_steps("advantage", "selection", "correction", "maxent")
FINAL_STATES = ("FAILED", "COMPLETED", "CANCELLED")
# As sitecustomize.py, this replaces the trainer. Task 0 ends well, and task 1 is warned as soon as it starts.
STAND_IN_TRAINER = """
import os, signal, sys, time
if "orarl.main" in sys.orig_argv:
    print("started", flush=True)
    if os.environ["SLURM_ARRAY_TASK_ID"] == "1":
        time.sleep(1)
        os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(4)
    os._exit(0)
"""


class Job:
    """A submitted sbatch file of the examples."""

    def __init__(self, script, folder, overrides, flags=(), **variables):
        self.run = RunFolder(folder)
        self.log = folder.with_suffix(".log")
        command = ["sbatch", "--parsable", f"--output={self.log}", *flags, ROOT / "examples" / "slurm" / script]
        command += [*overrides, f"trainer.output_dir={folder}"]
        environment = environment_without_ray_token() | variables | {"PYTHON": sys.executable}
        self.id = subprocess.check_output(command, env=environment, text=True).strip()

    def show(self, field):
        """Return a field of `scontrol show job`."""
        words = subprocess.check_output(["scontrol", "show", "job", self.id], text=True).split()
        return dict(word.split("=", 1) for word in words if "=" in word)[field]

    def wait_until(self, condition):
        """Wait for the condition, and fail with the job's log if the job ends without it."""
        while not condition():
            if self.show("JobState") in FINAL_STATES:
                assert condition(), self.log.read_text()
            time.sleep(0.2)

    def wait_for_state(self, state):
        self.wait_until(lambda: self.show("JobState") == state)

    def wait_for_step(self, step):
        self.wait_until(lambda: len(self.run.history()) > step)  # the first line is the validation before training


def test_a_two_node_job_that_is_warned_saves_requeues_and_finishes(base, train, tmp_path):
    settings = [*base, *SLOW_STEPS, "trainer.steps=8"]
    job = Job("multi_node.sbatch", tmp_path / "run", settings, ORARL_HEAD_HOST="127.0.0.2")
    job.wait_for_step(2)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job.id], check=True)

    job.wait_for_state("PENDING")
    (saved,) = job.run.checkpoints.steps()
    shards = list((job.run.checkpoints.path(saved) / "tensors").glob("*.distcp"))
    assert 2 <= saved < 8
    assert len(shards) == 2

    job.wait_for_state("COMPLETED")
    assert job.show("Restarts") == "1"
    assert series(job.run, "step") == list(range(9))
    assert not list(ROOT.glob(".orarl-attempts*"))
    assert_same_training(job.run, train("trainer.steps=8"))


@pytest.mark.parametrize("script", ["one_node.sbatch", "multi_node.sbatch"])
def test_a_job_whose_every_process_is_terminated_saves_first(base, tmp_path, script):
    job = Job(script, tmp_path / "run", [*base, *SLOW_STEPS, "trainer.steps=40"], ORARL_HEAD_HOST="127.0.0.2")
    job.wait_for_step(2)
    subprocess.run(["scancel", job.id], check=True)  # as a pre-emption or the time limit does
    job.wait_for_state("CANCELLED")
    assert job.run.checkpoints.steps() == series(job.run, "step")[-1:], job.log.read_text()


def test_cancelling_a_job_spares_another_with_the_same_host_and_long_temp_dir(base, tmp_path):
    long_temp_dir = tmp_path / ("t" * 120)
    long_temp_dir.mkdir()
    settings = [*base, *SLOW_STEPS, "trainer.steps=20"]
    cancelled = Job("one_node.sbatch", tmp_path / "a", settings, TMPDIR=str(long_temp_dir))
    survivor = Job("one_node.sbatch", tmp_path / "b", settings, TMPDIR=str(long_temp_dir))
    cancelled.wait_for_step(1)
    survivor.wait_for_step(1)
    subprocess.run(["scancel", cancelled.id], check=True)
    survivor.wait_for_state("COMPLETED")
    assert series(survivor.run, "step") == list(range(21))
    assert cancelled.show("Restarts") == "0"


def test_an_uncached_model_fails_at_once_naming_the_fetch_command(base, tmp_path):
    job = Job("one_node.sbatch", tmp_path / "run", [*base, "model.path=nobody/nothing"])
    job.wait_for_state("FAILED")
    assert "orarl fetch model.path=nobody/nothing" in job.log.read_text()


def test_a_task_of_an_array_requeues_only_itself_and_gives_up_if_it_never_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(STAND_IN_TRAINER)
    flags = ["--array=0-1", f"--output={tmp_path}/%a.log", "--open-mode=append"]
    job = Job("one_node.sbatch", tmp_path / "run", [], flags, PYTHONPATH=str(tmp_path))
    while subprocess.check_output(["squeue", "--noheader", f"--jobs={job.id}"]):
        # SLURM would hold a requeued task back for minutes.
        subprocess.run(["scontrol", "update", f"JobId={job.id}_1", "StartTime=now"], capture_output=True)
        time.sleep(0.5)

    healthy_log = (tmp_path / "0.log").read_text()
    warned_log = (tmp_path / "1.log").read_text()
    assert healthy_log.count("started") == 1
    assert warned_log.count("started") == 3
    assert "--time" in warned_log
    assert not list(tmp_path.glob(".orarl-attempts*"))
