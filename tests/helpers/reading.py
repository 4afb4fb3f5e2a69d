"""Read records from a file's text or rows, with no model and no Hydra."""

import json
from dataclasses import replace

from orarl.data.settings import DataConfig
from orarl.prompts.records.reading import read_records, stream_records
from orarl.tasks import task_of
from orarl.tasks.choices import options_of

TASK, OWN_REWARD = ["task"], ["my.py:reward"]


def saved(path, content):
    """Write text as it is, and rows as JSON Lines."""
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(text.encode())
    return path


def read(path, rewards=TASK, **settings):
    return read_records(DataConfig(train_files=[str(path)], **settings), "train", rewards)


def prompts_to_predict(path, **settings):
    records = stream_records(DataConfig(val_files=[str(path)], **settings), "val", None, blank_prompts=True)
    return [record and record.problem for record in records]


def oracles(records):
    found = task_of(records[0]).survey(records)
    return [task_of(record).oracle(replace(record, fields=found | record.fields)) for record in records]


def option_lines(record):
    return [option.line for option in options_of(record.fields)]
