"""Write a run's `model/` and `adapter/`, and keep hold of an export that another run starts from."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl import atomic
from orarl.errors import saving
from orarl.trainer import checkpoints
from orarl.trainer.run_folder import RunFolder
from orarl.workers.group import WorkerGroup

SETTINGS, TEMPLATE = "orarl.json", "orarl_prompt.jinja"
DESCRIPTION = "setup/export"
# Files of an earlier export that a later one may not have. Whatever else the folder holds is the user's.
_STALE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|orarl_prompt(_\d+)?\.jinja")


def describe(run: RunFolder, described: Mapping[str, Any], templates: Mapping[str, str], dtype: str) -> None:
    """Keep how the model is prompted and scored, so that any checkpoint can be exported with that.

    `templates` are the prompt templates' paths, by their names in an export.
    """
    with saving(folder := run.path / DESCRIPTION), atomic.new_folder(folder) as partial:
        atomic.write_text(partial / SETTINGS, atomic.to_json({**described, "dtype": dtype.removeprefix("torch.")}))
        for name, path in templates.items():
            shutil.copyfile(path, partial / name)


def add_description(source: Path, folder: Path, **changes: Any) -> None:
    """Copy it from a run's `DESCRIPTION`, or from an export."""
    described = json.loads((source / SETTINGS).read_bytes())
    atomic.write_text(folder / SETTINGS, atomic.to_json(described | changes, indent=1))
    for path in source.glob("orarl_prompt*.jinja"):
        shutil.copyfile(path, folder / path.name)


def export(run: RunFolder, workers: WorkerGroup, which: str) -> None:
    """`which` is the setting `trainer.export`."""
    store, folder = run.checkpoints, run.path / "model"
    step = store.choose(which)
    if step != store.steps()[-1]:
        workers.broadcast("storage.load", store.path(step) / checkpoints.TENSORS)
    with saving(folder):
        with atomic.new_files(folder) as model, atomic.new_files(run.path / "adapter") as adapter:
            workers.broadcast("storage.export", model, adapter)
            add_description(run.path / DESCRIPTION, model, step=step)
            written = {path.name for path in model.iterdir()}
        for path in folder.iterdir():
            if path.name not in written and _STALE.fullmatch(path.name):
                path.unlink()


def own_base(run: RunFolder, model_path: str) -> str | None:
    """The run's own copy of the export that `model.path` named when it began, if it can be resumed from that."""
    began_with, base = run.marker().get("base"), run.path / "base"
    same = began_with == str(Path(model_path).expanduser().absolute())
    return str(base) if same and base.is_dir() and run.checkpoints.steps() else None


def keep_base(run: RunFolder, folder: str, model_path: str) -> str:
    """The folder to load from. An export is replaced when its own run goes on, so this run links to its files."""
    source, base = Path(folder), run.path / "base"
    if not (source / SETTINGS).is_file() or source.resolve() == base.resolve():
        return folder
    with saving(base), atomic.new_folder(base) as partial:
        theirs = shutil.ignore_patterns(".*", "*.gguf")
        shutil.copytree(source, partial, ignore=theirs, copy_function=link)
    run.write_marker(run.marker() | {"base": model_path})
    return str(base)


def link(source: str | Path, target: str | Path) -> None:
    """A copy that takes no room, of a file that is never changed in place."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system
        shutil.copy2(source, target)
