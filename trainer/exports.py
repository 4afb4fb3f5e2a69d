"""Write a run's `model/` and `adapter/`, and keep hold of an export that another run starts from."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from orarl import atomic, export_settings
from orarl.config.schema import Config
from orarl.errors import saving
from orarl.trainer import checkpoints
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.stage import Context

# Files of an earlier export that a later one may not have. Whatever else the folder holds is the user's.
_STALE = re.compile(rf"model(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?|{re.escape(export_settings.TEMPLATE)}")


def export(run: RunFolder, context: Context, limits: Mapping[str, int]) -> None:
    """`limits` are the tokens of a reply in validation, by task."""
    store, folder = run.checkpoints, run.path / "model"
    step = store.choose(context.config.trainer.export)
    if step != store.steps()[-1]:
        context.workers.broadcast("load", store.path(step) / checkpoints.TENSORS)
    with saving(folder):
        with atomic.new_files(folder) as model, atomic.new_files(run.path / "adapter") as adapter:
            context.workers.broadcast("export", model, adapter)
            export_settings.write(model, context.config, step, limits, media=context.files.family is not None)
            written = {path.name for path in model.iterdir()}
        for path in folder.iterdir():
            if path.name not in written and _STALE.fullmatch(path.name):
                path.unlink()


def own_base(run: RunFolder, config: Config) -> str | None:
    """The run's own copy of the export that `model.path` named when it began, if it can be resumed from that."""
    began_with, base = run.marker().get("base"), run.path / "base"
    same = began_with == str(Path(config.model.path).expanduser().absolute())
    return str(base) if same and base.is_dir() and run.checkpoints.steps() else None


def keep_base(run: RunFolder, folder: str) -> str:
    """The folder to load from. An export is replaced when its own run goes on, so this run links to its files."""
    source, base = Path(folder), run.path / "base"
    if not (source / export_settings.SETTINGS).is_file() or source.resolve() == base.resolve():
        return folder
    with saving(base), atomic.new_folder(base) as partial:
        theirs = shutil.ignore_patterns(".*", "*.gguf")
        shutil.copytree(source, partial, ignore=theirs, copy_function=_link)
    run.write_marker(run.marker() | {"base": str(source)})
    return str(base)


def _link(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system
        shutil.copy2(source, target)
