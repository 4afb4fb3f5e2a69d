"""Train a model.

Usage: python -m orarl.main [key=value ...]
       python -m orarl.main -m trainer.seed=1,2,3
       python -m orarl.main --resume RUN
       python -m orarl.main --config-dir examples --config-name xquad

With no settings it trains SmolLM2-135M-Instruct on generated timelines.
"""

from orarl.api import train_with
from orarl.cli import run_command
from orarl.config.schema import Config


def job(config: Config) -> None:
    from orarl.trainer.build import dry_run  # transformers takes seconds, and a wrong key should not wait for it

    print(dry_run(config) if config.trainer.dry_run else train_with(config).summary())


if __name__ == "__main__":
    run_command(job, __doc__)
