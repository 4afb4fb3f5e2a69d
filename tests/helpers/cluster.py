"""What the tests that start Ray or SLURM share."""

import os
import shutil
from contextlib import contextmanager

from orarl.workers.distributed.ray_cluster import short_temp_dir
from tests.helpers.runs import USER_CODE

TWO_RANKS = ("workers=ray", "workers.world_size=2")


def slow_steps(*stages):
    """Return the settings for these stages and then a pause of a second, in which a test can send a signal."""
    names = ",".join(stages)
    return [f"algorithm.stages=[{names},'{USER_CODE}:pause']", "+algorithm.stage_args.pause.seconds=1"]


def environment_without_ray_token():
    """Return the environment of a user's shell, which lacks any token that an earlier test has set."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}


@contextmanager
def local_ray(cpus):
    """Start a Ray that is told it has this many CPUs, and yield its address."""
    import ray

    folder = short_temp_dir()
    context = ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=folder)
    try:
        yield context.address_info["gcs_address"]
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
