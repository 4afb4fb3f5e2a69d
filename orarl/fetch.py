"""Download what a config needs, so that its jobs can run on nodes without internet.

Usage: orarl fetch [the job's key=value ...]
"""

import sys

from orarl.cli import run_command
from orarl.config.schema import Config
from orarl.slurm import on_ray


def main() -> None:
    """Run the command."""
    sys.argv[1:] = on_ray(sys.argv[1:])  # The sbatch files do the same, so the same arguments are valid here.
    run_command(_fetch, __doc__, train=False, name="fetch")


def _fetch(config: Config) -> None:
    from orarl.jobs.fetch import fetch

    for line in fetch(config):
        print(line)


if __name__ == "__main__":
    main()
