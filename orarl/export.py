"""Write a checkpoint as a model with a model card. It uses no GPU, and works while the run goes on."""

from argparse import Namespace
from pathlib import Path

from orarl.cli import CommandParser


def main() -> None:
    """Run the command."""
    parser = CommandParser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="Export from this run folder, or from RUN:STEP.")
    parser.add_argument("--to", required=True, type=Path, metavar="FOLDER", help="Write into this new or empty folder.")
    parser.add_argument(
        "--step", help="Export this step: a number, last or best (default: the one in RUN/model, or else last)."
    )
    parser.add_argument("--adapter", action="store_true", help="Write only the LoRA adapter, in peft's layout.")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="Store the weights in this type (default: that of the run's model/).",
    )
    parser.add_argument(
        "--upload", metavar="OWNER/NAME", help="Also upload it to this private repository on the Hugging Face Hub."
    )
    parser.add_argument("--public", action="store_true", help="Let everyone see that repository.")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="Run the model code that someone else's run names."
    )
    parser.run(_export)


def _export(arguments: Namespace) -> None:
    from orarl.jobs.export.job import ExportOptions, export_checkpoint

    export_checkpoint(ExportOptions(**vars(arguments)))


if __name__ == "__main__":
    main()
