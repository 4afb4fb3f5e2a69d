"""Write a checkpoint as a model with a model card. It uses no GPU, and works while the run goes on."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orarl.cli import plain_errors
from orarl.errors import InputError
from orarl.runtime import atomic
from orarl.runtime.process import prepare_process
from orarl.trainer.run import checkpoint_ref

REMEDY = "No part of the model was kept. Free some space, or choose another folder with --to."


def main() -> None:
    parser = argparse.ArgumentParser("python -m orarl.export", description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder, or RUN:STEP")
    add("--to", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    add("--step", help="a step's number, last or best (default: last)")
    add("--adapter", action="store_true", help="write only the LoRA adapter, in peft's layout")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: that of the run's own model/")
    add("--upload", metavar="OWNER/NAME", help="also upload it to this private repository on the Hugging Face Hub")
    add("--public", action="store_true", help="let everyone see that repository")
    add("--trust-remote-code", action="store_true", help="run the model code that someone else's run names")
    arguments = parser.parse_args()
    prepare_process()
    with plain_errors():
        export(arguments)


def export(asked: argparse.Namespace) -> None:
    (run, which), target = checkpoint_ref.split(asked.run), asked.to.expanduser().resolve()
    if which and asked.step:
        raise InputError(f"{asked.run} and --step {asked.step} both name a step. Remove one.")
    if asked.public and not asked.upload:
        raise InputError("--public is about an upload. Add --upload OWNER/NAME, or remove it.")
    point = checkpoint_ref.find(run, which or asked.step or "last", f"--step {asked.step}" if asked.step else asked.run)
    with _claimed(target, f"--to {asked.to}"):
        from orarl.jobs.export import upload
        from orarl.jobs.export.card import model_card
        from orarl.jobs.export.checkpoint import Checkpoint
        from orarl.jobs.export.names import keep_names_only
        from orarl.jobs.export.scratch import remove_abandoned

        remove_abandoned()
        checkpoint = Checkpoint(point, asked.trust_remote_code)
        if asked.adapter and not checkpoint.config.model.lora_rank:
            raise InputError(f"--adapter: {run} trained the model's own weights, so it has none. Remove that option.")
        repository = asked.upload and upload.prepare_repository(asked.upload, asked.public)
        with atomic.writing(target, REMEDY), atomic.new_files(target) as folder:
            folder.mkdir(parents=True)
            (checkpoint.write_adapter if asked.adapter else checkpoint.write_model)(folder, asked.dtype)
            atomic.write_text(folder / "README.md", model_card(checkpoint, asked.adapter))
            if repository:
                keep_names_only(folder)
    print(f"Step {point.step} is in {target}")
    if repository:
        upload.upload(target, repository, f"Step {point.step}, trained with orarl")
        print(f"Uploaded to {repository}, which is {'public' if asked.public else 'private'}")


@contextmanager
def _claimed(target: Path, key: str) -> Iterator[None]:
    """Hold an empty folder for this export alone. If the export fails, a folder that was made for it is removed."""
    lock, is_new = target / ".orarl.lock", not target.exists()
    leftovers = {lock.name, atomic.PARTIAL}  # of an export that was killed

    def check_empty() -> None:
        if target.is_file() or {path.name for path in target.glob("*")} - leftovers:
            raise InputError(f"{key} is not empty, and nothing is overwritten. Choose another folder.")

    check_empty()
    with atomic.writing(target, REMEDY):
        target.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock, timeout=0).acquire()
        except Timeout as error:
            raise InputError(f"{key} is being written by another export. Choose another folder.") from error
    with held:
        try:
            check_empty()  # another export may have ended just now
            yield
        finally:
            lock.unlink(missing_ok=True)
            if is_new and not any(target.iterdir()):
                target.rmdir()


if __name__ == "__main__":
    main()
