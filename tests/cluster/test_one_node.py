"""A run that starts its own Ray or vLLM: who can reach it, and what a signal to all its processes does."""

import os
import signal
import time

import psutil
import pytest

from orarl.trainer.run.folder import RunFolder
from tests.cluster.conftest import TWO_RANKS
from tests.helpers import tiny_agent
from tests.helpers.runs import USER_CODE, assert_same_training
from tests.trainer.test_endings import start_alone

pytestmark = pytest.mark.slow
SLOW = f"algorithm.stages=[advantage,maxent,'{USER_CODE}:pause']", "+algorithm.stage_args.pause.seconds=1"
# A machine's profile may name its network in these, and a test wrapper loopback. Neither must decide.
ADDRESSES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "VLLM_HOST_IP": "127.0.0.2", "GLOO_SOCKET_IFNAME": "absent0"}


@pytest.fixture
def running(base, tmp_path, monkeypatch):
    """Start a run, and wait until it has taken a step."""
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    started = []

    def start(*settings, **environment):
        run = RunFolder(tmp_path / "run")
        started.append(process := start_alone([*base, *settings, f"trainer.output_dir={run.path}"], **environment))
        while not any(row["step"] for row in run.history()):
            assert process.poll() is None
            time.sleep(0.05)
        return psutil.Process(process.pid), process, run

    yield start
    for process in started:
        process.kill()


@pytest.mark.parametrize("workers", [TWO_RANKS, ("rollout=vllm",)], ids=["ray", "vllm"])
def test_it_listens_on_loopback_only_and_ray_asks_for_a_token(running, tmp_path, workers):
    model = f"model.path={tiny_agent.save_model(tmp_path / 'model')}", "rollout.max_new_tokens=20"
    root, process, _ = running(*model, *SLOW, *workers, "trainer.steps=30", **ADDRESSES)
    family = [root, *root.children(recursive=True)]
    ports = [(p.name(), c.laddr.ip) for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    open_ones = [(name, ip) for name, ip in ports if ip.removeprefix("::ffff:") not in ("127.0.0.1", "::1")]
    assert ports and not open_ones
    servers = [p.environ().get("RAY_AUTH_MODE") for p in family if p.name() == "gcs_server"]
    assert servers == ["token"] * (workers == TWO_RANKS)
    process.terminate()
    assert process.wait() == 143


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_ray_outlasts_a_signal_to_every_process_until_the_run_has_saved_and_then_ends(running, train, number):
    settings = *SLOW, "trainer.steps=5"
    root, process, run = running(*settings, *TWO_RANKS)
    family = [root, *root.children(recursive=True)]
    for member in family:
        os.kill(member.pid, number)
    assert process.wait() == 128 + number and run.checkpoints.steps() == [run.history()[-1]["step"]]
    assert not [p for p in psutil.wait_procs(family[1:], timeout=60)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert_same_training(train(*settings, folder="run"), train(*settings))
