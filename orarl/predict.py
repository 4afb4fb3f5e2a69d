"""Add a model's response to each record of a file. The records need no labels, and the same command resumes.

  python -m orarl.predict run/model questions.csv answers.csv
  python -m orarl.predict run:best questions.jsonl answers.jsonl data.columns.prompt=Text
  python -m orarl.predict run/model questions.csv samples.csv rollout.temperature=0.8 rollout.n=4

python -m orarl.main --help lists the settings.
"""

import argparse
import re
from pathlib import Path

from orarl.cli import as_override, plain_errors, quoted
from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.runtime import redaction
from orarl.runtime.process import prepare_process


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m orarl.predict", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub name, or a checkpoint as RUN:STEP")
    add("records", metavar="IN", help="anything that data.val_files takes")
    add("output", metavar="OUT", type=Path, help="a new file that ends in .jsonl, .csv, .tsv or .parquet")
    add("settings", nargs="*", metavar="key=value")
    add("--column", default="response", help="the name of the new column (default: response)")
    add("--source", metavar="NAME", help="prompt the records as this source of the model's run")
    asked = parser.parse_intermixed_args()
    prepare_process()
    with plain_errors():
        redaction.learn_arguments(asked.settings)
        for word in asked.settings:
            if not re.match(r"\+*[\w.]+=", word) or word.startswith(("model.path=", "data.val_files=")):
                raise InputError(f"{word} is not a further setting. Write MODEL IN OUT, and then any key=value.")
        source = (
            f"{{path:{quoted(asked.records)},name:{quoted(asked.source)}}}" if asked.source else quoted(asked.records)
        )
        given = [f"model.path={quoted(asked.model)}", f"data.val_files=[{source}]"]
        config = load_config([*given, *map(as_override, asked.settings)], train=False)
        from orarl.jobs.inference.prediction import predict

        output = asked.output.expanduser().absolute()
        print(f"{predict(config, output, asked.column)} records are in {output}")


if __name__ == "__main__":
    main()
