"""From the settings that name data to a split's records."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from orarl.data import generated, hub
from orarl.data.columns import Row
from orarl.data.settings import DataConfig
from orarl.data.sources import expand, read_rows, training_files
from orarl.process import collector_paused
from orarl.prompting.format_prompt import FormatPrompt
from orarl.prompting.records import make_record
from orarl.prompting.release import worded
from orarl.types import Own, Record


@collector_paused()
def read_records(
    data: DataConfig, split: str, rewards: Sequence[str] | None, in_environment: bool = False
) -> list[Record]:
    """All that `stream_records` gives."""
    records = stream_records(data, split, rewards, in_environment)
    return list(tqdm(records, f"Reading {split} records", unit="record", delay=2, leave=False, disable=None))


def stream_records(
    data: DataConfig, split: str, rewards: Sequence[str] | None, in_environment: bool = False
) -> Iterator[Record]:
    """The `train` or `val` records. With no training files, both are generated timelines.

    `rewards` are the run's reward functions, or None if nothing is scored. A record needs a task and an answer only
    where its task scores it, and `in_environment` it needs no prompt.
    """
    sources = list(zip(data.paths(split), data.owns(split), strict=True))
    key, columns, firsts = f"data.{split}_files", set(data.columns), dict[str | None, Record]()
    for number, (source, own) in enumerate(sources or [(generated.DEFAULT, Own())] * (not data.train_files)):
        unlabelled = rewards is None or "task" not in (own.reward or rewards)
        for name in training_files(source, data.paths("val")) if split == "train" else expand(source, key):
            downloaded = hub.download_folders(name)
            root = Path(data.media_root or (downloaded[0] if name.startswith(hub.HUB) else Path(name).parent))
            allowed = [folder.resolve() for folder in (*downloaded, root)]
            for where, row in read_rows(name, key, data, split):
                if data.fields:
                    row = Row(
                        row | {k: v for k, v in data.fields.items() if row.get(k) is None}, getattr(row, "columns", ())
                    )
                record = make_record(where, row, own.task or data.task, unlabelled, root, number, own, in_environment)
                record = worded(record, data.release, root) if data.release else record
                columns.update(row, getattr(row, "columns", ()))
                if downloaded:
                    hub.check_media_inside(record, allowed)
                firsts.setdefault(own.format_prompt or data.format_prompt, record)
                yield record
    for template, record in firsts.items():
        if template and (split == "train" or not data.train_files):
            FormatPrompt(template).render(record, record.text, lambda value: value, columns)
