"""Write a run's `model/` and `adapter/`, and keep hold of an export that a run starts from."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from orarl.errors import saving
from orarl.models.copying import copy_adapters_files, is_foreign_link, small_files, source_files
from orarl.models.files import ModelFiles
from orarl.models.hub import PROTOCOL
from orarl.runtime import atomic
from orarl.trainer.run.checkpoints import TENSORS
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import ADAPTER_FOLDER, BASE_FOLDER, MODEL_FOLDER
from orarl.trainer.run.protocol import TEMPLATE_NAME, Protocol
from orarl.workers.group import WorkerGroup

DESCRIPTION = "setup/export"  # the folder of the run's protocol, with which any checkpoint can be exported
SHARD_NAME = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_protocol(run: RunFolder, protocol: Protocol, limits: Mapping[str, int], dtype: str, files: ModelFiles) -> None:
    """Store the protocol with the run, and check that the model's files can be exported.

    `limits` are the token limits of all the run's tasks, and `dtype` is the type that it computes in.
    """
    source_files(files, files.adapter)  # raises now what would otherwise fail after the last step
    protocol = replace(
        protocol,
        token_limits=limits,
        compute_dtype=dtype.removeprefix("torch."),
        merged_adapter=protocol.model.lora_rank > 0,
    )
    folder = run.path / DESCRIPTION
    with saving(folder), atomic.new_folder(folder) as partial:
        protocol.write(partial)


def export(run: RunFolder, workers: WorkerGroup, which: str, files: ModelFiles) -> None:
    """Export the checkpoint that `which`, the setting `trainer.export`, names. The workers must hold the last one."""
    step = run.checkpoints.choose(which)
    if step != run.checkpoints.steps()[-1]:
        workers.load_checkpoint(run.checkpoints.path(step) / TENSORS)
    saved_protocol = Protocol.read(run.path / DESCRIPTION)
    assert saved_protocol is not None
    protocol = replace(saved_protocol, step=step)

    model_folder = run.path / MODEL_FOLDER
    adapter_folder = run.path / ADAPTER_FOLDER
    with saving(model_folder):
        with atomic.new_files(model_folder) as new_model, atomic.new_files(adapter_folder) as new_adapter:
            workers.export(new_model, new_adapter)
            protocol.write(new_model)
            if new_adapter.exists():
                complete_adapter(new_adapter, protocol, files)
            model_files = os.listdir(new_model)
        _remove_stale_files(model_folder, written=model_files)
        _remove_stale_files(adapter_folder, written=protocol.templates())
    run.update_metadata(exported_at=run.checkpoints.steps()[-1])


def complete_adapter(folder: Path, protocol: Protocol, files: ModelFiles) -> None:
    """Add to an adapter's tensors all that says how it is prompted and scored."""
    replace(protocol, merged_adapter=False).write(folder)
    copy_adapters_files(files, folder)


def is_shard_or_template(name: str) -> bool:
    """Tell whether an earlier export may have written a file of this name, which a later one lacks."""
    return bool(SHARD_NAME.fullmatch(name) or TEMPLATE_NAME.fullmatch(name))


def _remove_stale_files(folder: Path, written: Collection[str]) -> None:
    """Delete the shards and templates of an earlier export. Whatever else the folder holds is the user's."""
    for path in list(folder.glob("*")):
        if path.name not in written and is_shard_or_template(path.name):
            path.unlink()


def keep_base(run: RunFolder, folder: str, model_path: str) -> str:
    """Return the folder to load the starting model from. `folder` is where `model_path` was found.

    An export is replaced when its run goes on. So a run that starts from one links to its files, in `base/`.
    """
    source = Path(folder)
    base = run.path / BASE_FOLDER
    is_export = (source / PROTOCOL).is_file()
    if not is_export or source.resolve() == base.resolve():
        return folder

    small_files(source)  # raises if a file that the model needs is a link to some other file
    left_out = {path.name for path in source.iterdir() if _is_left_out_of_base(path)}
    with saving(base), atomic.new_folder(base) as partial:
        shutil.copytree(source, partial, ignore=lambda *_: left_out, copy_function=link)
    run.update_metadata(base=model_path)
    return str(base)


def _is_left_out_of_base(path: Path) -> bool:
    if path.name.startswith(".") or path.suffix == ".gguf":
        return True
    is_weights = path.suffix in (".safetensors", ".bin")
    return is_foreign_link(path) and not is_weights


def link(source: str | Path, target: str | Path) -> None:
    """Copy a file that is never changed in place. Where it can be, the copy is a hard link, which takes no room."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system
        shutil.copy2(source, target)
