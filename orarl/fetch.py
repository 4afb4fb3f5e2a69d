"""Download what a config needs, so that its jobs can run on nodes without internet.

Usage: python -m orarl.fetch [the job's own key=value ...]
"""

from orarl.cli import run_command
from orarl.config.schema import Config
from orarl.data.model_files import locate


def job(config: Config) -> None:
    print(f"{config.model.path} is in {locate(config.model)}")


if __name__ == "__main__":
    run_command(job, __doc__, train=False)
