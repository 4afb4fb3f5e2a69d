"""Read records from a file's text or rows, with no model."""

import json
from dataclasses import replace

from orarl.data.settings import DataConfig
from orarl.prompts.records.reading import read_records, stream_records
from orarl.tasks import task_of
from orarl.tasks.choices import options_of
from orarl.trainer.inputs import read_split
from orarl.trainer.run.settings import load_config

TASK = ["task"]
OWN_REWARD = ["my.py:reward"]


def saved(path, content):
    """Write text as it is, and rows as JSON Lines. Return the path."""
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(text.encode())
    return path


def read(path, rewards=TASK, **settings):
    """Read a training file under these settings of `DataConfig`, without Hydra."""
    return read_records(DataConfig(train_files=[str(path)], **settings), "train", rewards)


def read_with_overrides(source, *overrides, split="train"):
    """Read a source as a command with these overrides would."""
    config = load_config([f"data.{split}_files='{source}'", *overrides])
    return read_split(config, split)


def prompts_to_predict(path, **settings):
    """Return the prompt of each row of a file to predict, or None where the row has none."""
    records = stream_records(DataConfig(val_files=[str(path)], **settings), "val", None, blank_prompts=True)
    return [None if record is None else record.problem for record in records]


def oracles(records):
    """Return the oracle's text for each record, after the task has surveyed them all."""
    found = task_of(records[0]).survey(records)
    return [task_of(record).oracle(replace(record, fields=found | record.fields)) for record in records]


def option_lines(record):
    """Return a record's options as its prompt shows them."""
    return [option.line for option in options_of(record.fields)]
