"""Train several methods or settings on several seeds, and say which differences are shown. The same command resumes.

  orarl compare algorithm=sft,grpo,orarl trainer.output_dir=compared
  orarl compare --arm sft algorithm=sft --arm both algorithm=grpo trainer.sft_steps=20

An arm is one of the things compared. A setting with several values makes an arm of each; other settings are shared.
The seeds are trainer.seed=1,2,3 unless you name others. orarl keys lists the settings.
"""

from argparse import Namespace

from orarl.cli import CommandParser
from orarl.config.recipes import find_recipe
from orarl.errors import printable


def main() -> None:
    """Run the command."""
    parser = CommandParser("compare", __doc__)
    parser.add_settings()
    parser.add_argument(
        "--arm",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME", "key=value"),
        help="Add an arm with this name and these settings.",
    )
    parser.add_argument("--baseline", metavar="NAME", help="Compare the others with this arm (default: the first).")
    parser.add_argument(
        "--metric", default="val/score", help="Compare this validation metric; higher is better (default: val/score)."
    )
    parser.add_argument(
        "--discard-weights", action="store_true", help="Delete each run's checkpoints and model once it is scored."
    )
    parser.add_recipe_options()
    parser.run(_compare)


def _compare(arguments: Namespace) -> None:
    from orarl.jobs.compare_arms import plan_arms

    recipe = find_recipe(arguments.config_dir, arguments.config_name)
    folder, arms = plan_arms(arguments.settings, arguments.arm, recipe)

    from orarl.jobs.compare import Comparison  # It imports torch, so the settings are checked first.

    comparison = Comparison(folder, arms, arguments.baseline or next(iter(arms)), arguments.metric)
    try:
        comparison.run(arguments.discard_weights)
    finally:
        print(printable(comparison.summary()))


if __name__ == "__main__":
    main()
