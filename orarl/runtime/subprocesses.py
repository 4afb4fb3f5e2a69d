"""Child processes that survive a stop signal, but not their parent.

Terminals, containers and SLURM signal every process at once. The controller answers by saving a checkpoint, for which
it still needs its children. So they ignore those signals, and end when the controller does.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Ctrl-C, a termination, SLURM's warning, and a terminal that closes. The controller saves and stops on each.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
PARENT_CHECK_INTERVAL_S = 0.5

_sentinels: list[subprocess.Popen] = []  # these are held so that their pipes stay open


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Block the stop signals inside, so that processes which start there begin with them blocked."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def outlast_stop_signals() -> None:
    """Unblock the stop signals in a child, and handle them by doing nothing.

    Unlike a blocked or ignored signal, a handler is not inherited by the programs that the user's code then starts.
    """
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def serve_parent(parent_pid: int) -> None:
    """Make this child ignore the stop signals, and end when its parent does, with all the programs that it started."""
    os.setpgid(0, 0)  # a signal to the run's process group then also misses the programs that a reward or a tool runs
    outlast_stop_signals()
    # This process may be killed at a time limit, with no chance to clean up. That closes the shell's input, and the
    # shell then kills the process group.
    sentinel = subprocess.Popen(["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE)
    _sentinels.append(sentinel)

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_CHECK_INTERVAL_S)
        kill_process_tree(os.getpid())

    threading.Thread(target=watch_parent, daemon=True).start()


def kill_process_tree(pid: int) -> None:
    """Kill a child, its process group, and those of its descendants that have left the group."""
    import psutil

    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(OSError):  # it may not lead a group yet
        os.kill(pid, signal.SIGKILL)
