"""Check the model code on this machine's GPU, then time whole steps. It needs no network and no model files.

python scripts/gpu_check [--tiny] [--only NAME ...] [--seconds N]

Every model has random weights. Each check has a process and a time limit of its own, so one that fails, hangs or
breaks CUDA costs only its row. The most valuable come first, and those that find no time left are listed.
Without a GPU, --tiny runs the same code at a size that suits a CPU.
"""

import argparse
import os
import sys
import time
from pathlib import Path

TOTAL_S = 600
PATIENCE = 4  # A check may take this many times its table's `USUAL_S`, which is an estimate.


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="time tiny models, not ones of 2B to 4B parameters")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the checks of these names")
    parser.add_argument("--seconds", type=float, default=TOTAL_S, help="the time limit of all checks together")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[2]))  # orarl need not be installed
    from orarl.runtime.process import library_settings

    os.environ.update(library_settings(), HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    import agreement
    import short_runs
    import torch
    import whole_steps
    from isolation import isolated

    if not arguments.tiny and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. On a CPU, add --tiny.")
    checks = [(agreement, "qwen3"), (short_runs, "graphs"), (whole_steps, "qwen3")]
    checks += [(table, name) for table in (short_runs, agreement, whole_steps) for name in table.MODELS]
    checks = list(dict.fromkeys(checks))
    names = dict.fromkeys(name for _, name in checks)
    if unknown := set(arguments.only or ()) - names.keys():
        parser.error(f"there is no check {unknown.pop()}. Use {', '.join(names)}.")

    failed = False
    left_out = []
    last_table = None
    for table, name in checks:
        if arguments.only and name not in arguments.only:
            continue
        seconds_left = arguments.seconds - (time.monotonic() - start)
        if seconds_left < table.USUAL_S:
            left_out.append(f"{name} of {table.__name__}")
            continue
        if table is not last_table:
            print(f"\n{table.__doc__}\n\n| {' | '.join(table.COLUMNS)} |\n{'|---' * len(table.COLUMNS)}|", flush=True)
            last_table = table
        for *cells, verdict in isolated(
            table.__name__, name, arguments.tiny, min(seconds_left, PATIENCE * table.USUAL_S)
        ):
            failed |= verdict.startswith("FAILED")
            blanks = [""] * (len(table.COLUMNS) - 1 - len(cells))
            print(f"| {' | '.join([*cells, *blanks, verdict])} |", flush=True)
    if left_out:
        print(f"\nNo time was left for {', '.join(left_out)}. Raise --seconds, or name them with --only.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"\n{'Some rows FAILED' if failed else 'All rows passed'} on {device}, in {time.monotonic() - start:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
