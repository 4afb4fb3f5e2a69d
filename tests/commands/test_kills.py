"""`kill -9` at seeded random moments. Run as a script, this file is the killer: it imports once, and forks each run."""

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

from orarl.config.loading import load_config
from orarl.runtime.process import poll
from orarl.trainer import build
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny_agent
from tests.helpers.runs import ROOT, assert_same_weights, responses, untimed

KILLS = 20
SETTINGS = "trainer.steps=80", "trainer.save_every=2", "trainer.val_every=3", "trainer.keep_last=1", "actor.lr=1e-3"


def changed(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def kill_again_and_again(arguments):
    import peft  # noqa: F401
    import verl  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    run, generator, moments = RunFolder(Path(load_config(arguments).trainer.output_dir)), random.Random(0), []
    for number in range(KILLS):
        newest = max(run.checkpoints.steps(), default=0)
        config = run.path / "config.yaml"
        written = changed(config)
        if (child := os.fork()) == 0:
            try:
                build.train(load_config(arguments))
            finally:
                os._exit(0)
        while changed(config) == written:
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.002)
        # A kill comes while the run starts, or a few steps on; every other one waits for a save.
        if steps := generator.randint(0, 3):
            while changed(run.samples("train", newest + steps + 1)) <= changed(config):
                assert os.waitpid(child, os.WNOHANG) == (0, 0)
                time.sleep(0.002)
        while number % 2 and not list(run.checkpoints.folder.glob("*.partial")):
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
        time.sleep(generator.uniform(0, 0.02 if number % 2 else 0.06))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert max(run.checkpoints.steps(), default=0) >= newest
        moments.append([len(run.history()), bool(list(run.checkpoints.folder.glob("*.partial")))])
    print(json.dumps(moments))


@pytest.mark.slow
def test_twenty_kills_end_in_the_unbroken_run(base, train, tmp_path):
    arguments = [*base, *SETTINGS, f"trainer.output_dir={tmp_path / 'run'}"]
    options = {"cwd": ROOT, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    moments = json.loads(subprocess.check_output([sys.executable, "-m", __name__, *arguments], **options))
    print("logged steps, and whether it was saving:", moments)
    assert len(moments) == KILLS and sum(saving for _, saving in moments) >= 5 and moments[-1][0] > 10
    resumed, unbroken = train(*SETTINGS, folder="run"), train(*SETTINGS)
    assert untimed(resumed) == untimed(unbroken) and responses(resumed) == responses(unbroken)
    assert resumed.checkpoints.steps() == unbroken.checkpoints.steps()
    assert_same_weights(resumed, unbroken)


if __name__ == "__main__":
    kill_again_and_again(sys.argv[1:])


@pytest.mark.slow
def test_a_run_in_an_environment_is_killed_and_leaves_no_process(base, train, tmp_path):
    settings = (
        *tiny_agent.in_environment(tiny_agent.save_model(tmp_path / "model")),
        "trainer.steps=6",
        "trainer.save_every=1",
    )
    run = RunFolder(tmp_path / "killed")
    process = psutil.Popen(
        [sys.executable, "-m", "orarl.main", *base, *settings, f"trainer.output_dir={run.path}"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    while not run.checkpoints.steps():
        assert process.poll() is None
        time.sleep(0.02)
    helpers = process.children(recursive=True)
    process.kill(), process.wait()
    left = poll(lambda: [p for p in helpers if p.is_running() and p.status() != "zombie"], lambda alive: not alive, 20)
    assert len(helpers) > 16 and not left and not (run.path / "model").exists()
    assert_same_weights(train(*settings, folder="killed"), train(*settings))
