"""A run that is killed with SIGKILL at seeded random moments ends as the unbroken run does.

Run as a script, this file is the killer. It imports everything once, and forks for each attempt.
"""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from orarl.runtime.polling import poll
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import train as train_config
from tests.helpers import tiny_agent
from tests.helpers.runs import ROOT, assert_same_weights, responses, untimed

KILLS = 20
SETTINGS = ("trainer.steps=80", "trainer.save_every=2", "trainer.val_every=3", "trainer.keep_last=1", "actor.lr=1e-3")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def modified_at(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def is_saving(run):
    return any(run.checkpoints.folder.glob("*.partial"))


def last_saved_step(run):
    return max(run.checkpoints.steps(), default=0)


def wait_until(condition, child, interval_s=0.002):
    while not condition():
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the run ended before it could be killed"
        time.sleep(interval_s)


def fork_training(arguments):
    child = os.fork()
    if child == 0:
        try:
            train_config(load_config(arguments))
        finally:
            os._exit(0)
    return child


def start_and_kill(run, arguments, generator, during_a_save):
    """Start the run, and kill it during its start or up to three steps later."""
    saved_step = last_saved_step(run)
    config_file = run.path / "config.yaml"
    previous_start = modified_at(config_file)
    child = fork_training(arguments)
    wait_until(lambda: modified_at(config_file) != previous_start, child)

    steps = generator.randint(0, 3)
    if steps:
        samples_file = run.samples("train", saved_step + steps + 1)
        wait_until(lambda: modified_at(samples_file) > modified_at(config_file), child)
    if during_a_save:
        wait_until(lambda: is_saving(run), child, interval_s=0)
    time.sleep(generator.uniform(0, 0.02 if during_a_save else 0.06))

    os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    assert status == signal.SIGKILL
    assert last_saved_step(run) >= saved_step


def kill_again_and_again(arguments):
    # The children then need not import these.
    import peft  # noqa: F401
    import verl  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    run = RunFolder(Path(load_config(arguments).trainer.output_dir))
    generator = random.Random(0)
    kills = []
    for index in range(KILLS):
        start_and_kill(run, arguments, generator, during_a_save=index % 2 == 1)
        kills.append({"logged_steps": len(run.history()), "was_saving": is_saving(run)})
    print(json.dumps(kills))


@pytest.mark.slow
def test_twenty_kills_end_in_the_unbroken_run(base, train, tmp_path):
    killer = [sys.executable, "-m", __name__, *base, *SETTINGS, f"trainer.output_dir={tmp_path / 'run'}"]
    kills = json.loads(subprocess.check_output(killer, cwd=ROOT, env=os.environ | ONE_THREAD))
    assert len(kills) == KILLS
    assert sum(kill["was_saving"] for kill in kills) >= 5, kills
    assert kills[-1]["logged_steps"] > 10, kills

    resumed = train(*SETTINGS, folder="run")
    unbroken = train(*SETTINGS)
    assert untimed(resumed) == untimed(unbroken)
    assert responses(resumed) == responses(unbroken)
    assert resumed.checkpoints.steps() == unbroken.checkpoints.steps()
    assert_same_weights(resumed, unbroken)


def still_alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_a_killed_run_in_an_environment_leaves_no_process_and_resumes(base, train, tmp_path):
    model = tiny_agent.save_model(tmp_path / "model")
    settings = [*tiny_agent.in_environment(model), "trainer.steps=6", "trainer.save_every=1"]
    run = RunFolder(tmp_path / "killed")
    arguments = [sys.executable, "-m", "orarl.main", *base, *settings, f"trainer.output_dir={run.path}"]
    process = psutil.Popen(arguments, env=os.environ | ONE_THREAD)
    while not run.checkpoints.steps():
        assert process.poll() is None
        time.sleep(0.02)
    children = process.children(recursive=True)
    process.kill()
    process.wait()

    assert len(children) > 16
    assert poll(lambda: still_alive(children), lambda alive: not alive, 20) == []
    assert not (run.path / "model").exists()
    assert_same_weights(train(*settings, folder="killed"), train(*settings))


if __name__ == "__main__":
    kill_again_and_again(sys.argv[1:])
