"""The memory plan keeps within the limit of a container or a SLURM job."""

import psutil
import pytest

from orarl.runtime import host_memory

MACHINE = psutil.virtual_memory().total
NO_LIMIT_IN_V1 = 9223372036854771712


@pytest.mark.parametrize(
    ("cgroups", "limits", "expected"),
    [
        ("0::/\n", {"memory.max": 4096}, 4096),  # Docker
        ("0::/job_7/step_0\n", {"job_7/memory.max": 4096, "job_7/step_0/memory.max": "max"}, 4096),  # SLURM
        ("0::/job_7\n", {"job_7/memory.max": "max", "job_8/memory.max": 4096}, MACHINE),
        ("4:memory:/docker/ab\n1:cpu,cpuacct:/\n", {"memory/memory.limit_in_bytes": 4096}, 4096),
        ("4:memory:/job\n0::/\n", {"memory/job/memory.limit_in_bytes": NO_LIMIT_IN_V1}, MACHINE),
        (None, {}, MACHINE),
    ],
)
def test_the_lowest_limit_above_the_process_counts(tmp_path, monkeypatch, cgroups, limits, expected):
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "CGROUPS_OF_PROCESS", tmp_path / "cgroup")
    if cgroups:
        (tmp_path / "cgroup").write_text(cgroups)
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert host_memory.allotted_memory() == expected
