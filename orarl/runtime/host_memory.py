"""How much of the machine's memory this job may use. A container or a SLURM job is killed when it goes past that."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUPS_OF_PROCESS = Path("/proc/self/cgroup")


def allotted_memory() -> int:
    """Return the machine's bytes, or the lowest limit that a cgroup sets on this process."""
    texts = [path.read_text().strip() for path in _limit_files() if path.exists()]
    limits = [int(text) for text in texts if text != "max"]
    return min([psutil.virtual_memory().total, *limits])


def _limit_files() -> Iterator[Path]:
    """Yield where the limits of the process's cgroup and of its ancestors would be, in both versions of cgroups."""
    if not CGROUPS_OF_PROCESS.exists():  # macOS
        return
    for line in CGROUPS_OF_PROCESS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        cgroup = PurePosixPath(name.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            if not controllers:
                yield CGROUP_ROOT / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / controllers / folder / "memory.limit_in_bytes"
