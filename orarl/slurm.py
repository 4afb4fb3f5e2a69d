"""The body of an sbatch job: start Ray across the allocation, train offline, and requeue after SLURM's warning.

Usage, as the last line of an sbatch file: exec orarl slurm [key=value ...]
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from orarl.cli import CommandParser
from orarl.errors import SIGNAL_EXIT_BASE
from orarl.runtime.polling import poll
from orarl.runtime.process import ATTEMPTS_FILE_VARIABLE, allotted_cpus
from orarl.runtime.subprocesses import stop_signals_held
from orarl.workers.distributed.ray_cluster import require_token, short_temp_dir

NODE_FLAG = "--ray-node"  # makes this command run one node's Ray, and not the job
TIME_LIMIT_WARNING = signal.SIGUSR1  # sbatch's --signal sends it shortly before the time limit
SLURM_SIGNALS = (TIME_LIMIT_WARNING, signal.SIGTERM)
START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 60
MAX_ATTEMPTS = 3  # in a row that save no checkpoint


def on_ray(arguments: list[str], address: str | None = None) -> list[str]:
    """Return the user's arguments with `workers=ray` and the address put before their overrides, so that theirs win."""
    defaults = []
    if not any(word.startswith("workers=") for word in arguments):
        defaults.append("workers=ray")
    if address:
        defaults.append(f"workers.address='{address}'")
    elif any(word.startswith(("--resume", "trainer.start_from=")) for word in arguments):
        defaults.append("workers.address=null")  # the stored config has the address of an earlier job

    # Hydra accepts its flags before the overrides or after them, but not between them.
    for index, word in enumerate(arguments):
        if "=" in word and not word.startswith("-"):
            return [*arguments[:index], *defaults, *arguments[index:]]
    return [*arguments, *defaults]


class TrainingProcess:
    """Runs the trainer as a child process, and passes SLURM's signals on to it from the moment that this exists."""

    def __init__(self) -> None:
        self.signals: list[int] = []
        self.process: subprocess.Popen | None = None
        for signum in SLURM_SIGNALS:
            signal.signal(signum, self._forward)

    def run(self, arguments: list[str]) -> int:
        """Train, and return the exit code. If a signal has come already, training does not start."""
        if self.signals:
            return 0
        self.process = subprocess.Popen([sys.executable, "-m", "orarl.main", *arguments])
        code = self.process.wait()
        return code if code >= 0 else SIGNAL_EXIT_BASE - code

    def was_stopped_by_warning(self, code: int) -> bool:
        """Say whether the warning of the time limit stopped training, or came before it could start."""
        if TIME_LIMIT_WARNING not in self.signals:
            return False
        return self.process is None or code == SIGNAL_EXIT_BASE + TIME_LIMIT_WARNING

    def _forward(self, signum: int, _frame: Any) -> None:
        self.signals.append(signum)
        if self.process is not None:
            self.process.send_signal(signum)


def run_job(overrides: list[str]) -> int:
    """Train on the allocation, requeue the job if it ran out of time, and return the exit code."""
    training = TrainingProcess()
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    require_token()
    attempts_file = _count_attempt()
    with ray_across_nodes() as address:
        code = training.run(on_ray(overrides, address))

    if not training.was_stopped_by_warning(code):  # after SIGTERM, SLURM itself decides whether to requeue
        attempts_file.unlink(missing_ok=True)
        return code
    if attempts_file.exists() and attempts_file.stat().st_size >= MAX_ATTEMPTS:
        attempts_file.unlink()
        sys.exit(
            f"Error: {MAX_ATTEMPTS} attempts in a row were stopped before they could save a new checkpoint. Raise "
            "sbatch's --time, or shorten the warning in --signal, so that start-up, a validation and a step fit."
        )
    print("Requeueing this job; it will resume.", file=sys.stderr)
    return subprocess.call(["scontrol", "requeue", job_id(os.environ)])


def _count_attempt() -> Path:
    """Add one byte to the job's file of attempts, and return its path. The trainer removes it at each checkpoint."""
    path = Path(f".orarl-attempts-{os.environ['SLURM_JOB_ID']}").absolute()  # beside the log that SLURM writes
    with suppress(OSError), path.open("a") as file:
        file.write(".")
    os.environ[ATTEMPTS_FILE_VARIABLE] = str(path)
    return path


def job_id(environment: Mapping[str, str]) -> str:
    """Return the id of this job alone. In one task of an array, `SLURM_JOB_ID` stands for the whole array."""
    if "SLURM_ARRAY_TASK_ID" in environment:
        return f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
    return environment["SLURM_JOB_ID"]


@contextmanager
def ray_across_nodes() -> Iterator[str | None]:
    """Run Ray on every node, and yield the head's address. With one node it is None, as the trainer starts Ray."""
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    if nodes == 1:
        yield None
        return

    address = _free_head_address()
    command = ["srun", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit=1", "--export=ALL"]
    cpus = os.environ.get("SLURM_CPUS_PER_TASK")
    if cpus:  # some SLURM versions do not pass it on to srun
        command.append(f"--cpus-per-task={cpus}")
    command += [sys.executable, "-m", "orarl.slurm", NODE_FLAG, address]

    # Each node prints one line when it is ready, and lives for as long as its standard input is open.
    step = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert step.stdin is not None
    assert step.stdout is not None
    try:
        for _ in range(nodes):
            if not step.stdout.readline():
                sys.exit("Error: Ray did not start on every node; its own message is above.")
        yield address
    finally:
        step.stdin.close()
        try:
            step.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            step.terminate()


def _free_head_address() -> str:
    import ray

    host = os.environ.get("ORARL_HEAD_HOST") or ray.util.get_node_ip_address()
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def run_node(address: str) -> None:
    """Run this node's Ray until standard input closes. It stops only its own processes, which `ray stop` would not."""
    for signum in SLURM_SIGNALS:
        signal.signal(signum, lambda *_: None)  # the trainer needs Ray until it has saved
    host, _, port = address.rpartition(":")
    temp_dir = short_temp_dir()
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    command.append(f"--num-cpus={allotted_cpus()}")
    # The system picks the ports, so that two jobs can share a node.
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    if os.environ["SLURM_NODEID"] == "0":  # where the batch script runs
        command += ["--head", f"--node-ip-address={host}", f"--port={port}"]
        command += ["--include-dashboard=false", f"--temp-dir={temp_dir}"]
    else:
        _wait_for_head(host, int(port))
        command.append(f"--address={address}")
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # despite its name, 0 bars any node from joining

    # `ray start` exits once the node is up. Its daemons stay in the process group that it led.
    with tempfile.TemporaryFile("w+") as log:
        with stop_signals_held():
            ray_start = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
            )
        try:
            if ray_start.wait() != 0:
                log.seek(0)
                sys.exit(log.read())
            print("ready", flush=True)
            sys.stdin.read()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ray_start.pid, signal.SIGKILL)
            shutil.rmtree(temp_dir, ignore_errors=True)


def _wait_for_head(host: str, port: int) -> None:
    def is_listening() -> bool:
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError:
            return False
        return True

    if not poll(is_listening, bool, START_TIMEOUT_S):
        sys.exit(f"Error: the Ray head at {host}:{port} did not answer within {START_TIMEOUT_S} s.")


def main() -> None:
    """Run the job, or one of its nodes."""
    parser = CommandParser("slurm", __doc__)
    parser.allow_abbrev = False  # all other options are the trainer's
    parser.add_argument(NODE_FLAG, dest="node_address", help=argparse.SUPPRESS)
    options, overrides = parser.parse_known_args()
    if "SLURM_JOB_ID" not in os.environ:
        sys.exit("Error: this runs inside a SLURM job. Submit examples/slurm/one_node.sbatch with sbatch.")
    if options.node_address:
        run_node(options.node_address)
    else:
        sys.exit(run_job(overrides))


if __name__ == "__main__":
    main()
