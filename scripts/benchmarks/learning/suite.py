"""The learning suite: five methods on four problems, at equal training time. It takes about six hours on two cores.

ORARL_DATA=... python scripts/benchmarks/learning/suite.py FOLDER [PROBLEM or STUDY ...] [--methods NAME ...]

It prints a table for each. What is finished is not repeated, so it can be stopped and started again. The first minutes
of each problem time its steps, and need a quiet machine; after that only the counts of steps matter.

FOLDER/figures.json holds every figure. To go on from ours, copy the one beside this script there.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean

import studies
from methods import METHODS, SEEDS, arm
from problems import PROBLEMS
from runs import Runs

from orarl.intervals import Interval, paired_difference

STUDIES = {study.__name__: study for study in (studies.slowness, studies.maxent, studies.distillation)}


def table(runs: Runs, methods: Sequence[str]) -> Iterator[str]:
    start = runs.score("untrained", None, "test")
    yield "| Method | Steps | Rate | Score | Against `sft` | Reply tokens | Shows working | Added loss on other text |"
    yield "|---" * 8 + "|"
    yield f"| untrained | | | {start['score']:.2f} | | {start['length']:.0f} | {start['working']:.0%} | |"
    scores: dict[str, dict] = {}
    for method in dict.fromkeys(["sft", *methods]):
        own = arm(runs, method)
        results = {seed: own.tested(seed) for seed in SEEDS}
        scores[method] = {seed: figures["score"] for seed, figures in results.items()}
        length, working, loss = (mean(f[key] for f in results.values()) for key in ("length", "working", "text_loss"))
        gap = "" if method == "sft" else f"{paired_difference(scores[method], scores['sft']):+.2f}"
        cells = [METHODS[method], own.settings()["trainer.steps"], f"{own.rate():.0e}".replace("e-0", "e-")]
        cells += [f"{Interval.of([*scores[method].values()]):.2f}", gap, f"{length:.0f}", f"{working:.0%}"]
        yield f"| {' | '.join(map(str, cells))} | {loss - start['text_loss']:+.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join([*PROBLEMS, *STUDIES])}; default: all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS], help="beside sft; default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PROBLEMS, *STUDIES}:
        parser.error(f"there is no part {unknown.pop()}")
    folder = arguments.folder.absolute()
    for part in arguments.parts or [*PROBLEMS, *STUDIES]:
        lines = STUDIES[part](folder) if part in STUDIES else table(Runs(part, folder), arguments.methods)
        print("\n".join([f"\n### {part}\n", *lines]), flush=True)


if __name__ == "__main__":
    main()
