"""The sbatch files, on a SLURM cluster of two one-CPU nodes."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers.runs import ROOT, USER_CODE, assert_same_training, series

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("sbatch") and "SLURM_CONF" in os.environ), reason="needs a test cluster"),
]
SLOW_STEPS = [
    f"algorithm.stages=[advantage,selection,correction,maxent,'{USER_CODE}:pause']",
    "+algorithm.stage_args.pause.seconds=1",
    "trainer.steps=8",
]
WARNED_AT_ONCE = """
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
    def __init__(self, script, folder, overrides, flags=(), **environment):
        self.run, self.log = RunFolder(folder), folder.with_suffix(".log")
        command = ["sbatch", "--parsable", f"--output={self.log}", *flags, ROOT / "examples" / "slurm" / script]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")} | environment
        command += [*overrides, f"trainer.output_dir={folder}"]
        self.id = subprocess.check_output(command, env=environment | {"PYTHON": sys.executable}, text=True).strip()

    def state(self):
        text = subprocess.check_output(["scontrol", "show", "job", self.id], text=True)
        return dict(word.split("=", 1) for word in text.split() if "=" in word)

    def wait(self, condition):
        while not condition():
            assert self.state()["JobState"] not in ("FAILED", "COMPLETED", "CANCELLED") or condition(), (
                self.log.read_text()
            )
            time.sleep(0.2)

    def wait_for_state(self, name):
        self.wait(lambda: self.state()["JobState"] == name)


def test_a_two_node_job_that_is_signalled_requeues_and_finishes(base, train, tmp_path):
    job = Job("multi_node.sbatch", tmp_path / "run", [*base, *SLOW_STEPS], ORARL_HEAD_HOST="127.0.0.2")
    job.wait(lambda: len(job.run.history()) >= 3)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job.id], check=True)
    job.wait_for_state("PENDING")
    (saved,) = job.run.checkpoints.steps()
    assert 2 <= saved < 8 and len(list((job.run.checkpoints.path(saved) / "tensors").glob("*.distcp"))) == 2
    job.wait_for_state("COMPLETED")
    assert not list(ROOT.glob(".orarl-attempts*"))
    assert job.state()["Restarts"] == "1" and series(job.run, "step") == list(range(9))
    assert_same_training(job.run, train("trainer.steps=8"))


@pytest.mark.parametrize("script", ["one_node.sbatch", "multi_node.sbatch"])
def test_a_job_whose_every_process_is_terminated_saves_first(base, tmp_path, script):
    job = Job(script, tmp_path / "run", [*base, *SLOW_STEPS, "trainer.steps=40"], ORARL_HEAD_HOST="127.0.0.2")
    job.wait(lambda: len(job.run.history()) >= 3)
    subprocess.run(["scancel", job.id], check=True)  # as a pre-emption or the time limit does
    job.wait_for_state("CANCELLED")
    assert job.run.checkpoints.steps() == series(job.run, "step")[-1:], job.log.read_text()


def test_two_jobs_share_a_host_and_a_long_temp_dir(base, tmp_path):
    long = tmp_path / ("t" * 120)
    long.mkdir()
    settings = [*base, *SLOW_STEPS, "trainer.steps=20"]
    doomed, survivor = (Job("one_node.sbatch", tmp_path / name, settings, TMPDIR=str(long)) for name in "ab")
    for job in (doomed, survivor):
        job.wait(lambda job=job: len(job.run.history()) >= 2)
    subprocess.run(["scancel", doomed.id], check=True)
    survivor.wait_for_state("COMPLETED")
    assert series(survivor.run, "step") == list(range(21)) and doomed.state()["Restarts"] == "0"


def test_an_uncached_model_fails_at_once_naming_the_fetch_command(base, tmp_path):
    job = Job("one_node.sbatch", tmp_path / "run", [*base, "model.path=nobody/nothing"])
    job.wait_for_state("FAILED")
    assert "python -m orarl.fetch model.path=nobody/nothing" in job.log.read_text()


def test_a_task_of_an_array_requeues_only_itself_and_gives_up_if_it_never_saves(tmp_path, monkeypatch):
    """The trainer is a stand-in that is warned as soon as it starts, but in task 0, which ends well."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(WARNED_AT_ONCE)
    flags = ["--array=0-1", f"--output={tmp_path}/%a.log", "--open-mode=append"]
    job = Job("one_node.sbatch", tmp_path / "run", [], flags, PYTHONPATH=str(tmp_path))
    while subprocess.check_output(["squeue", "--noheader", f"--jobs={job.id}"]):
        subprocess.run(["scontrol", "update", f"JobId={job.id}_1", "StartTime=now"], capture_output=True)
        time.sleep(0.5)
    first, last = ((tmp_path / f"{task}.log").read_text() for task in (0, 1))
    assert (first.count("started"), last.count("started")) == (1, 3) and "Raise sbatch's --time" in last
    assert not list(tmp_path.glob(".orarl-attempts*"))
