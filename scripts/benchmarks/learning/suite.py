"""The learning suite: five methods on four problems, at equal training time. It takes about seven hours on two cores.

ORARL_DATA=... python scripts/benchmarks/learning/suite.py [PROBLEM or STUDY ...] [--methods NAME ...] [--figures FILE]

It prints a table for each. Every figure is kept in one JSON file and is not measured twice, so the suite can be stopped
and started again. By default that file is ours, beside this script: name a new one to measure everything yourself. The
runs go to a folder beside that file, whose name ends in .runs.

The first minutes of each problem time its steps, and need a quiet machine. After that only the counts of steps matter.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, median

import studies
from methods import METHODS, SEEDS, arm
from problems import PROBLEMS
from runs import Runs

from orarl.algorithm.intervals import Interval, paired_difference

STUDIES = {study.__name__: study for study in (studies.slowness, studies.maxent, studies.distillation)}
COLUMNS = "Problem", "Method", "Steps", "Seconds", "Rate", "Score", "Lead of `auto`", "Reply tokens", "Forgetting"


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(problem: str, ledger: Path, methods: Sequence[str]) -> Iterator[str]:
    runs = Runs(problem, ledger)
    start = runs.score("untrained", None, "test")
    arms = {method: arm(runs, method) for method in METHODS if method in {"sft", "auto", *methods}}
    results = {method: [own.tested(seed) for seed in SEEDS] for method, own in arms.items()}
    scores: dict[str, dict] = {method: dict(enumerate(run["score"] for run in own)) for method, own in results.items()}
    yield row(*COLUMNS)
    yield "|---" * len(COLUMNS) + "|"
    yield row(problem, "untrained", "", "", "", f"{start['score']:.2f}", "", f"{start['length']:.0f}", "")
    for method, own in arms.items():
        lead = f"{paired_difference(scores['auto'], scores[method]):+.2f}"
        yield row(
            problem,
            METHODS[method],
            own.settings()["trainer.steps"],
            round(median(run["seconds"] for run in results[method])),
            f"{own.rate():.0e}".replace("e-0", "e-"),
            f"{Interval.of([*scores[method].values()]):.2f}",
            "" if method == "auto" else "the same runs" if own.name == arms["auto"].name else lead,
            round(mean(run["length"] for run in results[method])),
            f"{mean(run['text_loss'] for run in results[method]) - start['text_loss']:+.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join([*PROBLEMS, *STUDIES])}; default: all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS], help="sft and auto always run")
    parser.add_argument("--figures", type=Path, default=Path(__file__).with_name("figures.json"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PROBLEMS, *STUDIES}:
        parser.error(f"there is no part {unknown.pop()}")
    ledger = arguments.figures.absolute()
    for part in arguments.parts or [*PROBLEMS, *STUDIES]:
        lines = STUDIES[part](ledger) if part in STUDIES else table(part, ledger, arguments.methods)
        print("\n".join([f"\n### {part}\n", *lines]), flush=True)


if __name__ == "__main__":
    main()
