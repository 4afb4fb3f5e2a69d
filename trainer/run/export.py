"""Write a run's `model/` and `adapter/`, and keep hold of an export that another run starts from."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from orarl.errors import saving
from orarl.models.copying import copy_adapters_files, is_foreign_link, small_files, source_files
from orarl.models.files import ModelFiles
from orarl.models.hub import PROTOCOL
from orarl.runtime import atomic
from orarl.trainer.run import checkpoints
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.protocol import TEMPLATE_NAME, Protocol
from orarl.workers.group import WorkerGroup

DESCRIPTION = "setup/export"  # holds the protocol, so that any checkpoint can be exported with it
_SHARD = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def is_shard_or_template(name: str) -> bool:
    """Tell whether an earlier export may have written a file of this name, which a later one lacks."""
    return bool(_SHARD.fullmatch(name) or TEMPLATE_NAME.fullmatch(name))


def save_protocol(run: RunFolder, protocol: Protocol, limits: Mapping[str, int], dtype: str, files: ModelFiles) -> None:
    """Store the protocol with the run, and check that the model's files can be exported.

    `limits` are the token limits of all the run's tasks, and `dtype` is the type that it computes in.
    """
    source_files(files, files.adapter)
    protocol = replace(protocol, token_limits=limits, compute_dtype=dtype.removeprefix("torch."))
    with saving(folder := run.path / DESCRIPTION), atomic.new_folder(folder) as partial:
        replace(protocol, merged_adapter=protocol.model.lora_rank > 0).write(partial)


def complete_adapter(folder: Path, protocol: Protocol, files: ModelFiles) -> None:
    """Add to an adapter's tensors all that says how it is prompted and scored."""
    replace(protocol, merged_adapter=False).write(folder)
    copy_adapters_files(files, folder)


def export(run: RunFolder, workers: WorkerGroup, which: str, files: ModelFiles) -> None:
    """`which` is the setting `trainer.export`."""
    store = run.checkpoints
    step = store.choose(which)
    if step != store.steps()[-1]:
        workers.broadcast("storage.load", store.path(step) / checkpoints.TENSORS)
    saved = Protocol.read(run.path / DESCRIPTION)
    assert saved is not None
    protocol = replace(saved, step=step)
    with saving(run.path / "model"):
        with atomic.new_files(run.path / "model") as model, atomic.new_files(run.path / "adapter") as adapter:
            workers.broadcast("storage.export", model, adapter)
            protocol.write(model)
            if adapter.exists():
                complete_adapter(adapter, protocol, files)
            written = {"model": set(os.listdir(model)), "adapter": {PROTOCOL, *protocol.templates()}}
        for part, names in written.items():  # whatever else a folder holds is the user's
            for path in (run.path / part).glob("*"):
                if path.name not in names and is_shard_or_template(path.name):
                    path.unlink()


def own_base(run: RunFolder, model_path: str) -> str | None:
    """The run's own copy of the export that `model.path` named when it began, if it can be resumed from that."""
    began_with, base = run.marker().get("base"), run.path / "base"
    same = began_with == str(Path(model_path).expanduser().absolute())
    return str(base) if same and base.is_dir() and run.checkpoints.steps() else None


def keep_base(run: RunFolder, folder: str, model_path: str) -> str:
    """The folder to load from. An export is replaced when its own run goes on, so this run links to its files."""
    source, base = Path(folder), run.path / "base"
    if not (source / PROTOCOL).is_file() or source.resolve() == base.resolve():
        return folder
    left_out = shutil.ignore_patterns(".*", "*.gguf")(source, os.listdir(source))
    left_out |= {path.name for path in source.iterdir() if is_foreign_link(path) and not _is_weights(path)}
    small_files(source)  # refuses such a link where the model needs it
    with saving(base), atomic.new_folder(base) as partial:
        shutil.copytree(source, partial, ignore=lambda *_: left_out, copy_function=link)
    run.write_marker(run.marker() | {"base": model_path})
    return str(base)


def _is_weights(path: Path) -> bool:
    return path.suffix in (".safetensors", ".bin")


def link(source: str | Path, target: str | Path) -> None:
    """A copy that takes no room, of a file that is never changed in place."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system
        shutil.copy2(source, target)
