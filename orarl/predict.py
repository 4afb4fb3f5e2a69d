"""Add a model's response to each record of a file. The records need no labels, and the same command resumes.

  orarl predict run/model questions.csv answers.csv
  orarl predict run:best questions.jsonl answers.jsonl data.columns.prompt=Text
  orarl predict run/model questions.csv samples.csv rollout.temperature=0.8 rollout.n=4

orarl keys lists the settings.
"""

import re
from argparse import Namespace
from pathlib import Path

from orarl.cli import CommandParser
from orarl.config.command_line import as_override, quoted
from orarl.errors import InputError


def main() -> None:
    """Run the command."""
    parser = CommandParser("predict", __doc__)
    parser.add_argument("model", metavar="MODEL", help="Use this model: a folder, a hub name, or RUN:STEP.")
    parser.add_argument("records", metavar="IN", help="Read these records: anything that data.val_files takes.")
    parser.add_argument("output", metavar="OUT", type=Path, help="Write this new .jsonl, .csv, .tsv or .parquet file.")
    parser.add_settings()
    parser.add_argument("--column", default="response", help="Give the new column this name (default: response).")
    parser.add_argument("--source", metavar="NAME", help="Prompt the records as this source of the model's run.")
    parser.run(_predict)


def _predict(arguments: Namespace) -> None:
    from orarl.trainer.run.settings import load_config

    config = load_config(_overrides(arguments), train=False)

    from orarl.jobs.predict import predict  # It imports torch, so the settings are checked first.

    output = arguments.output.expanduser().absolute()
    count = predict(config, output, arguments.column)
    print(f"{count} records are in {output}")


def _overrides(arguments: Namespace) -> list[str]:
    source = quoted(arguments.records)
    if arguments.source:
        source = f"{{path:{source},name:{quoted(arguments.source)}}}"
    overrides = [f"model.path={quoted(arguments.model)}", f"data.val_files=[{source}]"]
    for word in arguments.settings:
        if not re.match(r"\+*[\w.]+=", word) or word.startswith(("model.path=", "data.val_files=")):
            raise InputError(f"{word} is not a further setting. Write MODEL IN OUT, and then any key=value.")
        overrides.append(as_override(word))
    return overrides


if __name__ == "__main__":
    main()
