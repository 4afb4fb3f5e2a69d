"""Write one HTML page about one or more runs, finished or live. It needs no network and no server."""

import argparse
from pathlib import Path

from orarl import atomic
from orarl.cli import plain_errors
from orarl.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser("python -m orarl.report", description=__doc__)
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path, help="a run folder, or a folder of them")
    parser.add_argument("-o", "--output", type=Path, help="default: report.html in the folder, or here for several")
    parser.add_argument("--steps", type=int, default=20, help="steps per run in the group explorer (default: 20)")
    parser.add_argument("--groups", type=int, default=8, help="groups per step in it (default: 8)")
    arguments = parser.parse_args()
    with plain_errors():
        output = arguments.output or (arguments.runs[0] if len(arguments.runs) == 1 else Path()) / "report.html"
        if output.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--output {output} would not open as a page. End it in .html.")
        if min(arguments.steps, arguments.groups) < 0:
            raise InputError("--steps and --groups cannot be negative.")
        from orarl.reporting.page import render
        from orarl.reporting.runs import find_runs

        atomic.write_text(output, render(find_runs(arguments.runs), arguments.steps, arguments.groups))
        print(output.absolute())


if __name__ == "__main__":
    main()
