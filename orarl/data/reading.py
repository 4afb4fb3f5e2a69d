"""From the settings that name data to a split's records."""

from pathlib import Path

from tqdm import tqdm

from orarl.config.schema import Config
from orarl.data import generated, hub
from orarl.data.records import make_record
from orarl.data.sources import expand, read_rows, training_files
from orarl.data.types import Record
from orarl.process import collector_paused


@collector_paused()
def read_records(config: Config, split: str) -> list[Record]:
    """The `train` or `val` records. With no training files, both are generated timelines."""
    paths = getattr(config.data, f"{split}_files")
    if not paths and config.data.train_files:
        return []
    data, own_reward, records = config.data, "task" not in config.reward.function, []
    key = f"data.{split}_files"
    with tqdm(desc=f"Reading {split} rows", unit="row", delay=2, leave=False, disable=None) as bar:
        for number, source in enumerate(paths or [generated.DEFAULT]):
            for name in training_files(source, data.val_files or ()) if split == "train" else expand(source, key):
                downloaded = hub.download_folders(name)
                root = Path(data.media_root or (downloaded[0] if name.startswith(hub.HUB) else Path(name).parent))
                allowed = [folder.resolve() for folder in (*downloaded, root)]
                for where, row in read_rows(name, key, data, split):
                    records.append(make_record(where, row, data.task, own_reward, root, number))
                    if downloaded:
                        hub.check_media_inside(records[-1], allowed)
                    bar.update()
    return records
