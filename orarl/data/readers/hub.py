"""Read Hugging Face data sets, by their name on the Hub or from a folder, and confine where their media may lie."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from orarl.data.media.fields import media_paths
from orarl.data.readers.arrow import arrow_rows, dataset_batches
from orarl.errors import InputError, brief
from orarl.types import Record

HUB = "hf:"
DATASET_DICT_FILE = "dataset_dict.json"
_COLON_OUTSIDE_A_SLICE = re.compile(r":(?![^[]*\])")


def is_saved_dataset(path: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder, from a `Dataset` or a `DatasetDict`."""
    if (path / DATASET_DICT_FILE).is_file():
        return True
    return (path / "state.json").is_file() and any(path.glob("*.arrow"))


def dataset_name(source: str) -> str:
    """Return the NAME of `hf:NAME:CONFIG:SPLIT`."""
    return source.removeprefix(HUB).partition(":")[0]


def has_no_splits(source: str) -> bool:
    """Return whether the source is one saved `Dataset`, which gives the same rows for training and for validation."""
    if not source.startswith(HUB):
        return False
    folder = Path(dataset_name(source))
    return is_saved_dataset(folder) and not (folder / DATASET_DICT_FILE).is_file()


def dataset_rows(source: str, key: str, split: str, only: Collection[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Return the data set's rows, or `only` those with these row numbers, counted from 1."""
    dataset = open_dataset(source, key, split)
    return arrow_rows(f"{source} {split}", dataset_batches(dataset), only=only)


def open_dataset(source: str, key: str, split: str) -> Any:
    """Return the `Dataset` that `hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT` names.

    NAME is a name on the Hub or a folder. SPLIT may have slices, as in `train[:99]`. Where the source has no SPLIT, our
    `split`, which is `train` or `val`, chooses one.
    """
    import datasets

    name, *qualifiers = _COLON_OUTSIDE_A_SLICE.split(source.removeprefix(HUB))
    if len(qualifiers) > 2:
        raise InputError(f"{key}={source}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    config_name = qualifiers[0] if len(qualifiers) == 2 else None
    try:
        if is_saved_dataset(Path(name)):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, config_name)
    except Exception as error:  # datasets, Arrow, the Hub's client and the system each raise errors of their own
        raise InputError(f"{key}={source} cannot be loaded: {brief(str(error.__cause__ or error), 300)}") from error

    has_splits = isinstance(loaded, dict)
    if has_splits:
        splits = loaded
        default_split = _default_split(splits, split)
    else:
        default_split = str(loaded.split or "train")
        splits = {default_split: loaded}
    wanted = qualifiers[-1] if qualifiers else default_split

    sizes = {split_name: len(rows) for split_name, rows in splits.items()}
    try:
        slices = datasets.ReadInstruction.from_spec(wanted).to_absolute(sizes)
    except (ValueError, AssertionError) as error:
        if has_splits:
            raise InputError(
                f"{key}={source} has only the splits {', '.join(splits)}. Name one, as in hf:NAME:train[:99]."
            ) from error
        raise InputError(
            f"{key}={source}: {name} is one saved Dataset, and has no split {wanted}. Split it with "
            f"train_test_split and save that, or write hf:{name} for all its rows."
        ) from error
    parts = [splits[part.splitname].select(range(part.from_, part.to)) for part in slices]
    return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(parts)


def _default_split(available: Collection[str], split: str) -> str:
    if split == "train":
        return "train"
    if "test" in available and "validation" not in available:
        return "test"
    return "validation"


def download_folders(name: str) -> list[Path]:
    """Return the folders that hold the files of a data set from the Hub. A source of the user's own has none."""
    from huggingface_hub import constants

    hub_cache = Path(constants.HF_HUB_CACHE)
    if name.startswith(HUB):
        import datasets

        dataset = dataset_name(name)
        folder = Path(dataset)
        if not folder.is_dir():
            folder = hub_cache / f"datasets--{dataset.replace('/', '--')}"
        return [folder, Path(datasets.config.DOWNLOADED_DATASETS_PATH)]

    for folder in Path(name).absolute().parents:
        is_cached_repository = folder.parent == hub_cache
        # `hf download --local-dir` leaves this folder behind.
        if is_cached_repository or (folder / ".cache" / "huggingface" / "download").is_dir():
            return [folder]
    return []


def check_media_inside(record: Record, folders: list[Path]) -> None:
    """Refuse a record whose media lie outside these folders, once links are resolved.

    Otherwise somebody else's data set could make us read the user's private files, and put them in a report.
    """
    for file in record.media:
        for path in media_paths(file):
            real_path = Path(os.path.realpath(path))
            if not any(real_path.is_relative_to(folder) for folder in folders):
                raise InputError(
                    f"{record.where}: {path} lies outside the data set's folder. If you mean it to be read, set "
                    "data.media_root to a folder that holds it."
                )
