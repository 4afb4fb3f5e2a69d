"""Usage: orarl evaluate MODEL DATA [key=value ...]

Score a model's greedy responses, print a table, and write evaluation.json and predictions.jsonl.
A model that orarl trained is prompted and scored as in its run.

  orarl evaluate run/model test.csv

  data.task=NAME                the task, for a model that orarl did not train
  validation.greedy_only=false  also sample, for pass@k and likely mislabels
  trainer.output_dir=FOLDER     where the files go (default: a folder in runs/)

orarl keys lists all settings, and orarl keys WORD searches them.
"""

from orarl.cli import run_command
from orarl.config.schema import Config


def main() -> None:
    """Run the command."""
    run_command(_evaluate, __doc__, train=False, name="evaluate", file_keys=("model.path", "data.val_files"))


def _evaluate(config: Config) -> None:
    from orarl.jobs.evaluate import evaluate
    from orarl.trainer.logs.summary import evaluation_summary

    print(evaluation_summary(evaluate(config)))
    print(f"Written to {config.trainer.output_dir}")


if __name__ == "__main__":
    main()
