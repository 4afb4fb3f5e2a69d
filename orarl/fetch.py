"""Download what a config needs, so that its jobs can run on nodes without internet.

Usage: python -m orarl.fetch [the job's own key=value ...]
"""

import sys

from orarl.cli import run_command
from orarl.config.schema import Config
from orarl.data.model_files import locate
from orarl.slurm import on_ray


def job(config: Config) -> None:
    print(f"{config.model.path} is in {locate(config.model)}")


if __name__ == "__main__":
    sys.argv[1:] = on_ray(sys.argv[1:])  # as the sbatch files do, so that the same arguments are valid
    run_command(job, __doc__, train=False)
