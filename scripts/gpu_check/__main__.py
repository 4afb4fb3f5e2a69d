"""Check the model code on this machine's GPU, then time whole steps. It needs no network and no model files.

python scripts/gpu_check [--tiny] [--only NAME ...]

Every model has random weights. Each check has a process and a time limit of its own, so one that fails, hangs or
breaks CUDA costs only its row. Without a GPU, --tiny runs the same code at a size that suits a CPU.
"""

import argparse
import os
import sys
import time
from pathlib import Path

TOTAL_S = 1500  # most of it goes to compiling


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="time tiny models, not ones of 2B to 4B parameters")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these models")
    parser.add_argument("--seconds", type=float, default=TOTAL_S, help="the time limit of all checks together")
    arguments = parser.parse_args()
    sys.path.append(str(Path(__file__).resolve().parents[2]))  # orarl need not be installed
    from orarl.runtime.process import library_settings

    os.environ.update(library_settings(), HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")
    import agreement
    import torch
    import whole_steps
    from isolation import isolated

    if not arguments.tiny and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. On a CPU, add --tiny.")
    if unknown := set(arguments.only or ()) - {*agreement.MODELS, *whole_steps.MODELS}:
        parser.error(f"there is no model {unknown.pop()}. Use {', '.join(agreement.MODELS)}.")
    tables = {
        table: [name for name in table.MODELS if name in (arguments.only or [name])]
        for table in (agreement, whole_steps)
    }
    shares, failed = sum(table.TIME_SHARE * len(names) for table, names in tables.items()), False
    for table, names in tables.items():
        print(f"\n{table.__doc__}\n\n| {' | '.join(table.COLUMNS)} |\n{'|---' * len(table.COLUMNS)}|", flush=True)
        for name in names:  # time that a check does not use goes to the later ones
            seconds = (arguments.seconds - (time.monotonic() - start)) * table.TIME_SHARE / shares
            shares -= table.TIME_SHARE
            for *cells, verdict in isolated(table.__name__, name, arguments.tiny, seconds):
                failed |= verdict != "ok"
                print(f"| {' | '.join([*cells, *[''] * (len(table.COLUMNS) - 1 - len(cells)), verdict])} |", flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"\n{'Some rows FAILED' if failed else 'All rows passed'} on {device}, in {time.monotonic() - start:.0f} s.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
