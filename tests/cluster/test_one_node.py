"""A run that starts a private Ray or vLLM: who can reach it, and what a signal to all its processes does."""

import os
import signal
import time

import psutil
import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny_agent
from tests.helpers.cluster import TWO_RANKS, slow_steps
from tests.helpers.runs import assert_same_training, start_alone

pytestmark = pytest.mark.slow
SLOW_STEPS = slow_steps("advantage", "maxent")
LOOPBACK = ("127.0.0.1", "::1")
# A machine's profile may name its network in these, and a test wrapper may name loopback. Neither must decide.
NETWORK_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "VLLM_HOST_IP": "127.0.0.2",
    "GLOO_SOCKET_IFNAME": "absent0",
}


@pytest.fixture
def start_run(base, tmp_path, monkeypatch):
    """Start a run in a separate process, wait until it has taken a step, and return the process and the run folder."""
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    processes = []

    def start(*settings, **environment):
        run = RunFolder(tmp_path / "run")
        process = start_alone([*base, *settings, f"trainer.output_dir={run.path}"], **environment)
        processes.append(process)
        while not any(row["step"] for row in run.history()):
            assert process.poll() is None
            time.sleep(0.05)
        return process, run

    yield start
    for process in processes:
        process.kill()


def process_tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def listening_addresses(processes):
    """Return the process name and the IP address of each socket that listens."""
    found = []
    for process in processes:
        for connection in process.net_connections():
            if connection.status == psutil.CONN_LISTEN:
                found.append((process.name(), connection.laddr.ip.removeprefix("::ffff:")))
    return found


@pytest.mark.parametrize(
    ("workers", "ray_auth_modes"), [(TWO_RANKS, ["token"]), (("rollout=vllm",), [])], ids=["ray", "vllm"]
)
def test_a_run_listens_on_loopback_only_and_ray_asks_for_a_token(start_run, tmp_path, workers, ray_auth_modes):
    model = tiny_agent.save_model(tmp_path / "model")
    settings = [f"model.path={model}", "rollout.max_new_tokens=20", *SLOW_STEPS, *workers, "trainer.steps=30"]
    process, _ = start_run(*settings, **NETWORK_VARIABLES)
    members = process_tree(process)

    listening = listening_addresses(members)
    assert listening
    assert [(name, ip) for name, ip in listening if ip not in LOOPBACK] == []
    ray_heads = [member for member in members if member.name() == "gcs_server"]
    assert [head.environ().get("RAY_AUTH_MODE") for head in ray_heads] == ray_auth_modes
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=lambda signum: signum.name)
def test_ray_survives_a_signal_to_every_process_until_the_run_has_saved_and_then_ends(start_run, train, signum):
    settings = [*SLOW_STEPS, "trainer.steps=5"]
    process, run = start_run(*settings, *TWO_RANKS)
    controller, *descendants = process_tree(process)
    for member in (controller, *descendants):
        os.kill(member.pid, signum)

    assert process.wait() == 128 + signum
    assert run.checkpoints.steps() == [run.history()[-1]["step"]]
    _, alive = psutil.wait_procs(descendants, timeout=60)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    assert_same_training(train(*settings, folder="run"), train(*settings))
