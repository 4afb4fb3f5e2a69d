"""The learning suite: four arms on five problems, at equal training time. It takes about nine hours of one core.

ORARL_DATA=... taskset -c 0 python scripts/benchmarks/learning/suite.py [PROBLEM ...] [--seeds 1 2 3] [--figures FOLDER]

It measures the seeds that are named, and prints a table of all that is known. Every figure is kept and is not measured
twice, so the suite can be stopped and started again. By default they are ours, beside this script: name a new folder to
measure everything yourself. Runs end by the clock, so give the process a core of its own.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from arms import SEEDS, Arms, Figures
from problems import PROBLEMS

from orarl.algorithm.intervals import Interval

ARM_TITLES = {
    "auto": "`auto`",
    "sft": "SFT",
    "short_sft": "SFT, in a third of the time",
    "grpo": "That, then `grpo`",
    "orarl": "That, then `orarl`",
}
COLUMNS = ("Problem", "Arm", "Score", "By seed", "Lead of `auto`", "Steps of SFT + RL", "Corpus figure")
CORPUS_FIGURES = ("bleu", "micro_f1", "macro_f1")


def format_row(*cells: object) -> str:
    """Return one line of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def table_rows(problem: str, figures: dict[str, Figures]) -> Iterator[str]:
    """Yield a row for each arm, over the seeds that it shares with `auto`."""
    for arm, title in ARM_TITLES.items():
        seeds = [seed for seed in SEEDS if f"{arm}-{seed}" in figures and f"auto-{seed}" in figures]
        if not seeds:
            continue
        runs = [figures[f"{arm}-{seed}"] for seed in seeds]
        scores = [run["scores"] for run in runs]
        scores_of_auto = [figures[f"auto-{seed}"]["scores"] for seed in seeds]
        pairs = zip(_mean_by_prompt(scores_of_auto), _mean_by_prompt(scores), strict=True)
        lead = "" if arm == "auto" else f"{Interval.of([of_auto - score for of_auto, score in pairs]):+.3f}"
        by_seed = ", ".join(f"{fmean(of_seed):.3f}" for of_seed in scores)
        mean_score = f"{fmean(_mean_by_prompt(scores)):.3f}"
        yield format_row(f"`{problem}`", title, mean_score, by_seed, lead, _steps(runs), _corpus_figure(runs))


def _steps(runs: list[Figures]) -> str:
    sft_steps = fmean(run["sft_steps"] for run in runs)
    rl_steps = fmean(run["rl_steps"] for run in runs)
    return f"{sft_steps:.0f} + {rl_steps:.0f}"


def _corpus_figure(runs: list[Figures]) -> str:
    for name in CORPUS_FIGURES:
        if name in runs[0]["benchmark"]:
            return f"`{name}` {fmean(run['benchmark'][name] for run in runs):.3f}"
    return ""


def _mean_by_prompt(scores_by_seed: list[list[float]]) -> list[float]:
    return [fmean(scores) for scores in zip(*scores_by_seed, strict=True)]


def main() -> None:
    """Measure what the command line names, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=f"Any of {', '.join(PROBLEMS)}; by default all.")
    parser.add_argument("--seeds", nargs="*", type=int, choices=SEEDS, default=SEEDS, help="With none, it only prints.")
    parser.add_argument("--arms", nargs="+", choices=ARM_TITLES, default=ARM_TITLES, help="By default all.")
    parser.add_argument("--figures", type=Path, default=Path(__file__).with_name("figures"), help="Their folder.")
    parser.add_argument("--runs", type=Path, default=Path(tempfile.gettempdir(), "orarl-suite"), help="Their folder.")
    arguments = parser.parse_args()
    for problem in arguments.problems:
        if problem not in PROBLEMS:
            parser.error(f"there is no problem {problem}")

    problems = {name: Arms(name, arguments.figures, arguments.runs) for name in arguments.problems or PROBLEMS}
    for seed in arguments.seeds:
        for arms in problems.values():
            arms.measure(seed, arguments.arms)

    print(format_row(*COLUMNS))
    print("|---" * len(COLUMNS) + "|")
    for name, arms in problems.items():
        for row in table_rows(name, arms.figures()):
            print(row)


if __name__ == "__main__":
    main()
