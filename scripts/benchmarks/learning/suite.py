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

from methods import METHOD_TITLES, SEEDS, make_arm
from problems import PROBLEMS
from runs import Runs
from studies import STUDIES

from orarl.algorithm.intervals import Interval, paired_difference

COLUMNS = ("Problem", "Method", "Steps", "Seconds", "Rate", "Score", "Lead of `auto`", "Response tokens", "Forgetting")
ALWAYS_RUN = ("sft", "auto")


def format_row(*cells: object) -> str:
    """Return one line of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def compare_methods(problem: str, figures_path: Path, methods: Sequence[str]) -> Iterator[str]:
    """Test each method on a problem with every seed, and yield the lines of a table."""
    runs = Runs(problem, figures_path)
    untrained = runs.score("untrained", None, "test")
    arms = {method: make_arm(runs, method) for method in METHOD_TITLES if method in ALWAYS_RUN or method in methods}
    results = {}
    scores: dict[str, dict] = {}  # by method and seed
    for method, arm in arms.items():
        results[method] = [arm.test(seed) for seed in SEEDS]
        scores[method] = {seed: figures["score"] for seed, figures in zip(SEEDS, results[method], strict=True)}

    yield format_row(*COLUMNS)
    yield "|---" * len(COLUMNS) + "|"
    yield format_row(
        problem, "untrained", "", "", "", f"{untrained['score']:.2f}", "", f"{untrained['length']:.0f}", ""
    )
    for method, arm in arms.items():
        if method == "auto":
            lead_of_auto = ""
        elif arm.name == arms["auto"].name:
            lead_of_auto = "the same runs"
        else:
            lead_of_auto = f"{paired_difference(scores['auto'], scores[method]):+.2f}"
        seconds = median(figures["seconds"] for figures in results[method])
        response_tokens = mean(figures["length"] for figures in results[method])
        forgetting = mean(figures["text_loss"] for figures in results[method]) - untrained["text_loss"]
        yield format_row(
            problem,
            METHOD_TITLES[method],
            arm.get_settings()["trainer.steps"],
            round(seconds),
            f"{arm.best_learning_rate():.0e}".replace("e-0", "e-"),
            f"{Interval.of(list(scores[method].values())):.2f}",
            lead_of_auto,
            round(response_tokens),
            f"{forgetting:+.2f}",
        )


def main() -> None:
    """Print the table of each problem and study that the command line names."""
    all_parts = [*PROBLEMS, *STUDIES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(all_parts)}. The default is all.")
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=METHOD_TITLES,
        default=list(METHOD_TITLES),
        help="The methods to compare. sft and auto always run.",
    )
    parser.add_argument(
        "--figures",
        type=Path,
        default=Path(__file__).with_name("figures.json"),
        help="The file that keeps the figures.",
    )
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in all_parts:
            parser.error(f"there is no part {part}")

    figures_path = arguments.figures.absolute()
    for part in arguments.parts or all_parts:
        if part in STUDIES:
            lines = list(STUDIES[part](figures_path))
        else:
            lines = list(compare_methods(part, figures_path, arguments.methods))
        print(f"\n### {part}\n")
        print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
