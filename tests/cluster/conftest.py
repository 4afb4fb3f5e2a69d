import os
import shutil
import subprocess
import sys

import pytest

from orarl.trainer.run.folder import RunFolder

TWO_RANKS = "workers=ray", "workers.world_size=2"


@pytest.fixture(scope="module")
def shared_ray():
    """One Ray for a module's tests; each run starts its own ranks on it."""
    import ray

    from orarl.workers.distributed.ray_cluster import short_temp_dir

    folder = short_temp_dir()
    context = ray.init("local", num_cpus=2, include_dashboard=False, _temp_dir=folder)
    yield context.address_info["gcs_address"]
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def launch(base, tmp_path):
    """Train in a process of its own, as a user does."""

    def run(*overrides, folder="run", code=0, module="main"):
        command = [
            sys.executable,
            "-m",
            f"orarl.{module}",
            *base,
            f"trainer.output_dir={tmp_path / folder}",
            *overrides,
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment)
        assert result.returncode == code, result.stderr
        return RunFolder(tmp_path / folder), result.stderr

    return run
