"""Train a model.

Usage: python -m orarl.main [key=value ...]
       python -m orarl.main -m trainer.seed=1,2,3
       python -m orarl.main --config-dir examples --config-name xquad

With no settings it trains SmolLM2-135M-Instruct on generated timelines.
"""

from orarl.cli import run_command
from orarl.config.schema import Config


def job(config: Config) -> None:
    from orarl.trainer.jobs import dry_run, train  # torch takes seconds, and a wrong key should not wait for it
    from orarl.trainer.summary import run_summary

    print(dry_run(config) if config.trainer.dry_run else run_summary(train(config)))


if __name__ == "__main__":
    run_command(job, __doc__)
