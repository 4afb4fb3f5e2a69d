"""Score a model's greedy responses, and write evaluation.json and predictions.jsonl.

Usage: python -m orarl.evaluate model.path=RUN/model data.val_files=val.jsonl trainer.output_dir=FOLDER [key=value ...]
"""

from orarl.cli import run_command
from orarl.config.schema import Config


def main() -> None:
    """Run the command."""
    run_command(_evaluate, __doc__, train=False, name="evaluate")


def _evaluate(config: Config) -> None:
    from orarl.jobs.evaluate import evaluate
    from orarl.trainer.logs.summary import evaluation_summary

    print(evaluation_summary(evaluate(config)))
    print(f"Written to {config.trainer.output_dir}")


if __name__ == "__main__":
    main()
