"""The `orarl` command, which `python -m orarl` also runs. It hands over to the module of a subcommand."""

import difflib
import importlib
import os
import sys
from typing import NamedTuple


class Command(NamedTuple):
    """A subcommand: the module of `orarl` whose `main` runs it, and its line in the help."""

    module: str
    summary: str


COMMANDS = {
    "train": Command("main", "Train a model on your data."),
    "evaluate": Command("evaluate", "Score a model on a labelled file."),
    "predict": Command("predict", "Add a model's response to each record of a file."),
    "report": Command("report", "Write an HTML page about one or more runs."),
    "export": Command("export", "Write a checkpoint as a model, and upload it if you wish."),
    "compare": Command("compare", "Train several methods or settings on several seeds."),
    "prepare": Command("prepare", "Mix annotation files into one training file."),
    "fetch": Command("fetch", "Download what a job needs, for nodes without internet."),
    "slurm": Command("slurm", "Train across the nodes of an sbatch job."),
    "keys": Command("keys", "List all settings, or search them."),
    "completion": Command("completion", "Complete commands and settings in bash or zsh."),
}
USAGE = """Usage: orarl COMMAND [FILE ...] [key=value ...]

What a command works on comes first, and then any settings:

  orarl train tickets.csv data.task=classification trainer.output_dir=run
  orarl evaluate run/model test.csv

Commands:
{commands}

orarl COMMAND --help says more."""
EXIT_BAD_INPUT = 2


def main() -> None:
    """Run the subcommand that the first argument names."""
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help", "help"):
        lines = [f"  {name:12}{command.summary}" for name, command in COMMANDS.items()]
        print(USAGE.format(commands="\n".join(lines)))
        return
    if name not in COMMANDS:
        (closest,) = difflib.get_close_matches(name, COMMANDS, n=1) or ["train"]
        print(f"Error: the first word must be a command, such as {closest}. orarl --help lists them.", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    del sys.argv[1]
    sys.path.append(os.getcwd())  # An import path may name a module in this folder. Put last, it shadows nothing.
    importlib.import_module(f"orarl.{COMMANDS[name].module}").main()


if __name__ == "__main__":
    main()
