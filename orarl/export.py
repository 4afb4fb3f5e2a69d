"""Write a checkpoint as a model with a model card. It uses no GPU, and works while the run goes on."""

import argparse
from pathlib import Path

from orarl import atomic
from orarl.cli import plain_errors
from orarl.errors import InputError
from orarl.process import prepare_process
from orarl.trainer import points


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
    (run, which), target = points.split(asked.run), asked.to.expanduser().resolve()
    if which and asked.step:
        raise InputError(f"{asked.run} and --step {asked.step} both name a step. Remove one.")
    if asked.public and not asked.upload:
        raise InputError("--public is about an upload. Add --upload OWNER/NAME, or remove it.")
    point = points.find(run, which or asked.step or "last", f"--step {asked.step}" if asked.step else asked.run)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"--to {asked.to} is not empty, and nothing is overwritten. Choose another folder.")

    from orarl.shipping import upload
    from orarl.shipping.card import model_card
    from orarl.shipping.checkpoint import Checkpoint

    checkpoint = Checkpoint(point, asked.trust_remote_code)
    if asked.adapter and not checkpoint.config.model.lora_rank:
        raise InputError(f"--adapter: {run} trained the model's own weights, so it has none. Remove that option.")
    repository = asked.upload and upload.prepare_repository(asked.upload, asked.public)
    with atomic.new_files(target) as folder:
        folder.mkdir(parents=True)
        (checkpoint.write_adapter if asked.adapter else checkpoint.write_model)(folder, asked.dtype)
        atomic.write_text(folder / "README.md", model_card(checkpoint, asked.adapter))
    print(f"Step {point.step} is in {target}")
    if repository:
        upload.upload(target, repository, f"Step {point.step}, trained with orarl")
        print(f"Uploaded to {repository}, which is {'public' if asked.public else 'private'}")


if __name__ == "__main__":
    main()
