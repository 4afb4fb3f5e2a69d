import subprocess
import sys

import pytest

from orarl.trainer.run.folder import RunFolder
from tests.helpers.cluster import (
    environment_without_ray_token,
    local_ray,
)


@pytest.fixture(scope="module")
def shared_ray():
    """Start one Ray for a module's tests, and return its address. Each run starts new ranks on it."""
    with local_ray(cpus=2) as address:
        yield address


@pytest.fixture
def launch(base, tmp_path):
    """Run a command in a separate process, as a user does, and return its run folder and its standard error."""

    def run(*overrides, folder="run", code=0, module="main"):
        output_dir = tmp_path / folder
        command = [sys.executable, "-m", f"orarl.{module}", *base, f"trainer.output_dir={output_dir}", *overrides]
        result = subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment_without_ray_token())
        assert result.returncode == code, result.stderr
        return RunFolder(output_dir), result.stderr

    return run
