"""Write one HTML page about one or more runs, finished or live. It needs no network and no server."""

import argparse
from pathlib import Path

from orarl.cli import plain_errors


def main() -> None:
    parser = argparse.ArgumentParser("python -m orarl.report", description=__doc__)
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path, help="a run folder, or a folder of them")
    parser.add_argument("-o", "--output", type=Path, help="default: report.html in the folder, or here for several")
    parser.add_argument("--steps", type=int, default=20, help="steps per run in the group explorer (default: 20)")
    parser.add_argument("--groups", type=int, default=8, help="groups per step in it (default: 8)")
    arguments = parser.parse_args()
    with plain_errors():
        output = arguments.output or (arguments.runs[0] if len(arguments.runs) == 1 else Path()) / "report.html"
        from orarl.reporting.page import write_report

        print(write_report(arguments.runs, output, arguments.steps, arguments.groups))


if __name__ == "__main__":
    main()
