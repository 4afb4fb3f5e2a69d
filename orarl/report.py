"""Write one HTML page about one or more runs, finished or live. It needs no network and no server."""

from argparse import Namespace
from pathlib import Path

from orarl.cli import CommandParser


def main() -> None:
    """Run the command."""
    parser = CommandParser("report", __doc__)
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path, help="Read this run, or this folder of runs.")
    parser.add_argument(
        "-o", "--output", type=Path, help="Write this file (default: report.html in RUN_DIR, or here for several)."
    )
    parser.add_argument("--steps", type=int, default=20, help="Keep this many steps of a run's samples (default: 20).")
    parser.add_argument("--groups", type=int, default=8, help="Keep this many groups of each such step (default: 8).")
    parser.run(_report)


def _report(arguments: Namespace) -> None:
    from orarl.reporting.page import write_report

    default_folder = arguments.runs[0] if len(arguments.runs) == 1 else Path()
    output = arguments.output or default_folder / "report.html"
    print(write_report(arguments.runs, output, arguments.steps, arguments.groups))


if __name__ == "__main__":
    main()
