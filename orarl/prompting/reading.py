"""From the settings that name data to a split's records."""

from pathlib import Path

from tqdm import tqdm

from orarl.data import generated, hub
from orarl.data.settings import DataConfig
from orarl.data.sources import expand, read_rows, training_files
from orarl.process import collector_paused
from orarl.prompting.format_prompt import FormatPrompt
from orarl.prompting.records import make_record
from orarl.prompting.release import worded
from orarl.types import Record


@collector_paused()
def read_records(data: DataConfig, split: str, own_reward: bool = False) -> list[Record]:
    """The `train` or `val` records. With no training files, both are generated timelines.

    With `own_reward`, the user's functions do all the scoring, so a record needs neither task nor answer.
    """
    paths, records = getattr(data, f"{split}_files"), []
    if not paths and data.train_files:
        return []
    key, columns = f"data.{split}_files", set(data.columns)
    with tqdm(desc=f"Reading {split} records", unit="record", delay=2, leave=False, disable=None) as bar:
        for number, source in enumerate(paths or [generated.DEFAULT]):
            for name in training_files(source, data.val_files or ()) if split == "train" else expand(source, key):
                downloaded = hub.download_folders(name)
                root = Path(data.media_root or (downloaded[0] if name.startswith(hub.HUB) else Path(name).parent))
                allowed = [folder.resolve() for folder in (*downloaded, root)]
                for where, row in read_rows(name, key, data, split):
                    record = make_record(where, row, data.task, own_reward, root, number)
                    records.append(worded(record, data.release, root) if data.release else record)
                    columns.update(row, getattr(row, "columns", ()))
                    if downloaded:
                        hub.check_media_inside(records[-1], allowed)
                    bar.update()
    if data.format_prompt is not None and (split == "train" or not data.train_files):
        FormatPrompt(data.format_prompt).render(records[0], records[0].text, lambda value: value, columns)
    return records
