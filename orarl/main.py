"""Train a model.

Usage: python -m orarl.main [key=value ...]
       python -m orarl.main -m trainer.seed=1,2,3
       python -m orarl.main --resume RUN
       python -m orarl.main --config-dir examples --config-name xquad

With no settings it trains SmolLM2-135M-Instruct on generated timelines.
"""

import logging

from orarl.cli import run_command
from orarl.config.schema import Config

logger = logging.getLogger("orarl")


def main() -> None:
    """Run the command."""
    run_command(_train, __doc__)


def _train(config: Config) -> None:
    # Importing torch takes seconds, so say first what is coming.
    action = "Checking" if config.trainer.dry_run else "Starting"
    logger.info("%s %s on %s, in %s.", action, config.algorithm.name, config.model.path, config.trainer.output_dir)
    from orarl.jobs.export.scratch import remove_abandoned
    from orarl.trainer.dry_run import describe_run
    from orarl.trainer.logs.summary import run_summary
    from orarl.trainer.trainer import train

    if config.trainer.dry_run:
        print(describe_run(config))
        return
    remove_abandoned()
    print(run_summary(train(config)))


if __name__ == "__main__":
    main()
