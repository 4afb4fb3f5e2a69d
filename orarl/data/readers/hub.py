"""Hugging Face data sets, by hub name or folder, and the folders in which their media may lie."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from orarl.data.readers.parquet import BATCH, arrow_rows
from orarl.errors import InputError, brief
from orarl.types import Record

HUB = "hf:"


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def dataset_name(source: str) -> str:
    return source.removeprefix(HUB).partition(":")[0]


def has_no_splits(source: str) -> bool:
    """Whether it is one saved `Dataset`, which gives the same rows for training and for validation."""
    path = Path(dataset_name(source))
    return source.startswith(HUB) and is_saved_dataset(path) and not (path / "dataset_dict.json").is_file()


def open_dataset(source: str, key: str, split: str) -> Any:
    """`hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`, where NAME is a hub name or a folder."""
    import datasets

    name, *rest = re.split(r":(?![^[]*\])", source.removeprefix(HUB))  # not at the colon of a slice
    if len(rest) > 2:
        raise InputError(f"{key}={source}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        saved = is_saved_dataset(Path(name))
        found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, *rest[:-1])
    except Exception as error:  # its own, Arrow's, the hub client's and the system's
        raise InputError(f"{key}={source} cannot be loaded: {brief(str(error.__cause__ or error), 300)}") from error
    whole = not isinstance(found, dict)
    splits = {str(found.split or "train"): found} if whole else found
    usual = [*splits] if whole else ["train"] if split == "train" else ["validation", "test"]
    wanted = rest[-1] if rest else next((part for part in usual if part in splits), usual[0])
    try:
        parts = datasets.ReadInstruction.from_spec(wanted).to_absolute({key: len(rows) for key, rows in splits.items()})
    except (ValueError, AssertionError) as error:
        if whole:
            raise InputError(
                f"{key}={source}: {name} is one saved Dataset, and has no split {wanted}. Split it with "
                f"train_test_split and save that, or write hf:{name} for all its rows."
            ) from error
        raise InputError(
            f"{key}={source} has only the splits {', '.join(found)}. Name one, as in hf:NAME:train[:99]."
        ) from error
    chosen = [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
    return chosen[0] if len(chosen) == 1 else datasets.concatenate_datasets(chosen)


def dataset_rows(source: str, key: str, split: str, only: Collection[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Media stay bytes or paths. The rows lie in a mapped file, so those that are not wanted are never read."""
    return arrow_rows(f"{source} {split}", open_dataset(source, key, split).with_format("arrow").iter(BATCH), only=only)


def download_folders(name: str) -> list[Path]:
    """Where the files of a data set from the hub lie. Empty for any other source, which is the user's own."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE)
    if name.startswith(HUB):
        import datasets

        own = dataset_name(name)
        home = Path(own) if Path(own).is_dir() else cache / f"datasets--{own.replace('/', '--')}"
        return [home, Path(datasets.config.DOWNLOADED_DATASETS_PATH)]
    for folder in Path(name).absolute().parents:  # a file of a snapshot, or of `hf download --local-dir`
        if folder.parent == cache or (folder / ".cache" / "huggingface" / "download").is_dir():
            return [folder]
    return []


def check_media_inside(record: Record, folders: list[Path]) -> None:
    """Somebody else's data set must not make us read the user's own files, and put them in a report."""
    for file in record.media:
        for source in file.source if isinstance(file.source, tuple) else (file.source,):
            if isinstance(source, str) and not any(map(Path(os.path.realpath(source)).is_relative_to, folders)):
                raise InputError(
                    f"{record.where}: {source} lies outside the data set's folder. If you mean it to be read, set "
                    "data.media_root to a folder that holds it."
                )
