"""What `data.train_files` may name: a file, a glob, a folder, a Hugging Face data set, or generated rows."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orarl.config.schema import DataConfig
from orarl.data import generated, limits
from orarl.data.columns import renamed
from orarl.data.files import READERS, Rows, arrow_rows, file_rows
from orarl.errors import InputError, brief

HUB = "hf:"


def expand(source: str, key: str) -> list[str]:
    """A glob's or a folder's files, in name order. Anything else stands for itself."""
    path = Path(source)
    if source.startswith((HUB, generated.PREFIX)) or path.is_file():
        return [source]
    if _is_saved_dataset(path):
        return [HUB + source]
    if not path.is_dir() and not glob.has_magic(source):
        return [source]
    found = path.iterdir() if path.is_dir() else map(Path, glob.glob(source, recursive=True))
    files = [file for file in found if file.suffix.lower() in READERS and file.is_file()]
    files = [file for file in files if not file.name.startswith((".", "~$")) and not file.match("*.manifest.json")]
    if not files:
        raise InputError(f"{key}={source} holds no file that ends in {', '.join(READERS)}. Check the path.")
    return sorted(map(str, files))


def read_rows(name: str, key: str, config: DataConfig, split: str = "train") -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of one thing that `expand` gave, with our field names. `key` is the setting that named it."""
    if name.startswith(generated.PREFIX):
        yield from generated.generated_rows(name, split)
        return
    rows = _dataset_rows(name, key, split) if name.startswith(HUB) else file_rows(Path(name), key, config)
    unseen, row = dict(config.columns), None
    for where, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{where}: {brief(row)} is not a row. Write an object with named fields.")
        limits.check_nesting(where, row)
        result = renamed(where, row, config.columns)
        unseen = {field: column for field, column in unseen.items() if field not in result}
        yield where, result
    if row is None:
        raise InputError(f"{key}: {name} has no rows.")
    for field, column in unseen.items():
        raise InputError(f"data.columns.{field}={column}: {name} has no such column, only {brief(list(row), 200)}.")


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def open_dataset(source: str, key: str, split: str) -> Any:
    """`hf:NAME`, `hf:NAME:SPLIT` or `hf:NAME:CONFIG:SPLIT`, where NAME is a hub name or a folder."""
    import datasets

    name, *rest = source.removeprefix(HUB).split(":")
    if len(rest) > 2:
        raise InputError(f"{key}={source}: write hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        saved = _is_saved_dataset(Path(name))
        found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, *rest[:-1])
    except Exception as error:  # its own, Arrow's, the hub client's and the system's
        raise InputError(f"{key}={source} cannot be loaded: {brief(str(error.__cause__ or error), 300)}") from error
    if not isinstance(found, dict):
        return found
    for wanted in rest[-1:] or (["train"] if split == "train" else ["validation", "test"]):
        if wanted in found:
            return found[wanted]
    raise InputError(f"{key}={source} has only the splits {', '.join(found)}. Name one, as in hf:NAME:SPLIT.")


def _dataset_rows(source: str, key: str, split: str) -> Rows:
    dataset = open_dataset(source, key, split)
    return arrow_rows(f"{source} {split}", dataset.with_format("arrow").iter(64))  # media stay bytes or paths
