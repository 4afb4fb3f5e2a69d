"""The body of an sbatch job: start Ray across the allocation, train offline, and requeue after SLURM's warning.

Usage, as the last line of an sbatch file: exec python -m orarl.slurm [key=value ...]
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orarl.runtime.process import UNTIL_SAVED, poll, stop_signals_held
from orarl.workers.distributed.ray_cluster import allotted_cpus, require_token, short_temp_dir

NODE_FLAG = "--ray-node"
START_TIMEOUT_S = 600
MOST_ATTEMPTS = 3  # in a row that save nothing


def on_ray(arguments: list[str], address: str | None = None) -> list[str]:
    """The user's arguments, unchanged, after `workers=ray` and the address. Theirs win."""
    ours = [] if any(word.startswith("workers=") for word in arguments) else ["workers=ray"]
    if address or any(word.startswith(("--resume", "trainer.start_from=")) for word in arguments):
        ours.append(f"workers.address='{address}'" if address else "workers.address=null")  # not an earlier job's
    # Hydra wants its flags before the overrides, or after them, but not between.
    first = next((i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), len(arguments))
    return [*arguments[:first], *ours, *arguments[first:]]


def run_job(overrides: list[str]) -> int:
    heard: list[int] = []
    trainer: list[subprocess.Popen] = []

    def forward(number: int, _: Any) -> None:
        heard.append(number)
        for process in trainer:
            process.send_signal(number)

    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, forward)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    require_token()
    # The trainer removes this file when it saves a checkpoint. It lies where SLURM writes the job's log.
    attempts = Path(f".orarl-attempts-{os.environ['SLURM_JOB_ID']}").absolute()
    with suppress(OSError), attempts.open("a") as file:
        file.write(".")
    os.environ[UNTIL_SAVED], code = str(attempts), 0
    with ray_across_nodes() as address:
        if not heard:
            arguments = on_ray(overrides, address)
            trainer.append(subprocess.Popen([sys.executable, "-m", "orarl.main", *arguments]))
            code = trainer[0].wait()
    # It saved and stopped; or the signal came before there was anything to save. After SIGTERM, SLURM decides.
    warned = signal.SIGUSR1 in heard and (not trainer or code in (128 + signal.SIGUSR1, -signal.SIGUSR1))
    if warned and (not attempts.exists() or attempts.stat().st_size < MOST_ATTEMPTS):
        print("Requeueing this job; it will resume.", file=sys.stderr)
        return subprocess.call(["scontrol", "requeue", own_job(os.environ)])
    attempts.unlink(missing_ok=True)
    if warned:
        sys.exit(
            f"Error: {MOST_ATTEMPTS} attempts in a row were stopped before they could save a new checkpoint. Raise "
            "sbatch's --time, or shorten the warning in --signal, so that start-up, a validation and a step fit."
        )
    return code if code >= 0 else 128 - code


def own_job(environment: Mapping[str, str]) -> str:
    """One task of an array has the array's own id, which would stand for all of them."""
    if "SLURM_ARRAY_TASK_ID" in environment:
        return f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
    return environment["SLURM_JOB_ID"]


@contextmanager
def ray_across_nodes() -> Iterator[str | None]:
    """The head's address. One node needs none: the trainer starts its own Ray."""
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    if nodes == 1:
        yield None
        return
    import ray

    host = os.environ.get("ORARL_HEAD_HOST") or ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        address = f"{host}:{probe.getsockname()[1]}"
    command = ["srun", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1", "--export=ALL"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # some SLURM versions do not pass it on to srun
        command.append(f"--cpus-per-task={cpus}")
    # The nodes live for as long as their standard input is open.
    step = subprocess.Popen(
        [*command, sys.executable, "-m", "orarl.slurm", NODE_FLAG, address],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert step.stdin is not None and step.stdout is not None
    try:
        if not all(step.stdout.readline() for _ in range(nodes)):
            sys.exit("Error: Ray did not start on every node; its own message is above.")
        yield address
    finally:
        step.stdin.close()
        try:
            step.wait(60)
        except subprocess.TimeoutExpired:
            step.terminate()


def run_node(address: str) -> None:
    """One node's Ray, on ports that the system picks. It stops its own processes only, which `ray stop` would not."""
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # the trainer needs Ray until it has saved
    host, _, port = address.rpartition(":")
    temp_dir = short_temp_dir()
    command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", f"--num-cpus={allotted_cpus()}"]
    command += [
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
        "--disable-usage-stats",
    ]
    if os.environ["SLURM_NODEID"] == "0":  # where the batch script runs
        command += ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={temp_dir}"]
        command.append(f"--node-ip-address={host}")
    else:
        _wait_for(host, int(port))
        command.append(f"--address={address}")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # despite its name, 0 bars any node from joining
    with stop_signals_held():
        node = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
    try:
        log = []
        for line in node.stdout or ():
            log.append(line)
            if "Ray runtime started" in line:
                break
        else:
            sys.exit("".join(log))
        print("ready", flush=True)
        sys.stdin.read()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(node.pid, signal.SIGKILL)
        node.wait()
        shutil.rmtree(temp_dir, ignore_errors=True)


def _wait_for(host: str, port: int) -> None:
    def answers() -> bool:
        with suppress(OSError), socket.create_connection((host, port), timeout=5):
            return True
        return False

    if not poll(answers, bool, START_TIMEOUT_S):
        sys.exit(f"Error: the Ray head at {host}:{port} did not answer within {START_TIMEOUT_S} s.")


if __name__ == "__main__":
    if "SLURM_JOB_ID" not in os.environ:
        sys.exit("Error: this runs inside a SLURM job. Submit examples/slurm/one_node.sbatch with sbatch.")
    if sys.argv[1:2] == [NODE_FLAG]:
        run_node(sys.argv[2])
    else:
        sys.exit(run_job(sys.argv[1:]))
