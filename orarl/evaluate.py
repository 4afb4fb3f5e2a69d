"""Score a model's greedy answers, and write evaluation.json and predictions.jsonl.

Usage: python -m orarl.evaluate model.path=RUN/model data.val_files=val.jsonl trainer.output_dir=FOLDER [key=value ...]
"""

from orarl.api import score_with
from orarl.cli import run_command
from orarl.config.schema import Config


def job(config: Config) -> None:
    from orarl.trainer.logs.summary import evaluation_summary

    print(evaluation_summary(score_with(config)))
    print(f"Written to {config.trainer.output_dir}")


if __name__ == "__main__":
    run_command(job, __doc__, train=False)
