"""The steps of `orarl export`: find the checkpoint, claim the folder, write the model and its card, and upload them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from orarl.errors import InputError
from orarl.jobs.export.anonymise import anonymise_export
from orarl.jobs.export.card import CARD_FILE, model_card
from orarl.jobs.export.checkpoint import Checkpoint
from orarl.jobs.export.scratch import remove_abandoned
from orarl.jobs.export.upload import prepare_repository, upload_folder
from orarl.runtime import atomic
from orarl.trainer.run import checkpoint_ref
from orarl.trainer.run.checkpoint_ref import CheckpointRef
from orarl.trainer.run.folder import RunFolder

LOCK_FILE = ".orarl.lock"
DISK_FULL_REMEDY = "No part of the model was kept. Free some space, or choose another folder with --to."


@dataclass(frozen=True)
class ExportOptions:
    """The command's arguments, which its help describes."""

    run: str
    to: Path
    step: str | None
    adapter: bool
    dtype: str | None
    upload: str | None
    public: bool
    trust_remote_code: bool


def export_checkpoint(options: ExportOptions) -> None:
    """Write the export whole or not at all, upload it if that is asked for, and print where it is."""
    if options.public and not options.upload:
        raise InputError("--public is about an upload. Add --upload OWNER/NAME, or remove it.")
    ref = _find_checkpoint(options)
    target = options.to.expanduser().resolve()

    with _claim_empty_folder(target, f"--to {options.to}"):
        remove_abandoned()
        checkpoint = Checkpoint(ref, options.trust_remote_code)
        if options.adapter and not checkpoint.config.model.lora_rank:
            raise InputError(
                f"--adapter: {ref.run.path} trained the model's own weights, so it has none. Remove that option."
            )
        # A refusal from the hub should come before the slow part.
        repository = prepare_repository(options.upload, options.public) if options.upload else None
        with atomic.reporting_write_errors(target, DISK_FULL_REMEDY), atomic.new_files(target) as folder:
            _write_files(checkpoint, folder, options)
    print(f"Step {ref.step} is in {target}")

    if repository:
        upload_folder(target, repository, f"Step {ref.step}, trained with orarl")
        print(f"Uploaded to {repository}, which is {'public' if options.public else 'private'}")


def _find_checkpoint(options: ExportOptions) -> CheckpointRef:
    run_folder, step = checkpoint_ref.split(options.run)
    if not options.step:
        return checkpoint_ref.find(run_folder, step or _default_step(run_folder), options.run)
    if step:
        raise InputError(f"{options.run} and --step {options.step} both name a step. Remove one.")
    return checkpoint_ref.find(run_folder, options.step, f"--step {options.step}")


def _default_step(run_folder: Path) -> str:
    """Return the step that the run itself has exported, or its last if it is under way."""
    run = RunFolder(run_folder)
    step = run.exported_step()
    return str(step) if step in run.checkpoints.steps() else "last"


def _write_files(checkpoint: Checkpoint, folder: Path, options: ExportOptions) -> None:
    folder.mkdir(parents=True)
    if options.adapter:
        checkpoint.write_adapter(folder, options.dtype)
    else:
        checkpoint.write_model(folder, options.dtype)
    atomic.write_text(folder / CARD_FILE, model_card(checkpoint, options.adapter))
    if options.upload:
        anonymise_export(folder)


@contextmanager
def _claim_empty_folder(folder: Path, option: str) -> Iterator[None]:
    """Lock an empty folder for this export. If the export fails, a folder that was made for it is removed."""
    is_new = not folder.exists()
    _check_empty(folder, option)
    with atomic.reporting_write_errors(folder, DISK_FULL_REMEDY):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / LOCK_FILE, timeout=0).acquire()
        except Timeout as error:
            raise InputError(f"{option} is being written by another export. Choose another folder.") from error
    with lock:
        try:
            _check_empty(folder, option)  # Another export may have ended since the first check.
            yield
        finally:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def _check_empty(folder: Path, option: str) -> None:
    """Check that the folder holds at most what a killed export left behind."""
    names = {path.name for path in folder.glob("*")}
    if folder.is_file() or names - {LOCK_FILE, atomic.PARTIAL}:
        raise InputError(f"{option} is not empty, and nothing is overwritten. Choose another folder.")
