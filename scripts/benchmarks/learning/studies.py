"""Three further questions, each on one of the suite's problems. Each function gives the lines of a table."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any

from methods import PROMPTS_PER_STEP, SEEDS, Arm
from runs import Runs

import orarl
from orarl.algorithm.intervals import Interval, paired_difference

TEACHER, TEACHER_STEPS, STUDENT_SECONDS = "HuggingFaceTB/SmolLM2-360M-Instruct", 45, 60


def slowness(ledger: Path) -> Iterator[str]:
    """Why does `orarl` learn less than SFT where all samples fail? All take 25 steps, on one seed."""
    runs = Runs("timelines", ledger)
    common = {"algorithm": "orarl", "trainer.steps": 25, "actor.lr": 1e-4, "trainer.seed": SEEDS[0]}
    variants: dict[str, dict[str, Any]] = {
        "`orarl`": {},
        "`sft`": {"algorithm": "sft"},
        "`orarl` without its correction": {"algorithm.correction": False},
        "the same, with the oracle's advantage at 1": {
            "algorithm.correction": False,
            "algorithm.detached_oracle_match_best_min": 1.0,
        },
    }
    yield "| Method | Score | Training seconds |\n|---|---|---|"
    for number, (title, settings) in enumerate(variants.items()):
        figures = runs.score(f"slowness{number}", common | settings, "tune")
        yield f"| {title} | {figures['score']:.2f} | {figures['seconds']:.0f} |"
        runs.discard(f"slowness{number}")


def maxent(ledger: Path) -> Iterator[str]:
    """Does MaxEnt raise pass@8? It acts only beside an oracle, so this trains on the labelled records alone."""
    runs = Runs("numbers", ledger, "maxent")
    runs.splits = runs.splits._replace(others=[])
    scoring = {"validation.greedy_only": False, "reward.verdict": "is_between"}
    passes: dict[float, dict] = {}
    yield "| `maxent.tau` | Greedy | pass@8 | Against no MaxEnt |\n|---|---|---|---|"
    for tau in (float("inf"), 1.0, 0.25):
        results = {}
        for seed in SEEDS:
            settings = {"algorithm": "orarl", "trainer.steps": 24, "actor.lr": 3e-5, "maxent.tau": tau}
            results[seed] = runs.score(f"{tau}-seed{seed}", settings | {"trainer.seed": seed}, "tune", **scoring)
            runs.discard(f"{tau}-seed{seed}")
        passes[tau] = {seed: figures["pass@8"] for seed, figures in results.items()}
        gap = f"{paired_difference(passes[tau], passes[float('inf')]):+.2f}" if tau < float("inf") else ""
        greedy = mean(figures["score"] for figures in results.values())
        yield f"| {tau:g} | {greedy:.2f} | {mean(passes[tau].values()):.2f} | {gap} |"


def distillation(ledger: Path) -> Iterator[str]:
    """A larger model learns from the labels. Does the small one learn more from its scores, or from its replies?"""
    runs, sft_pace = Runs("numbers", ledger, "distillation"), Runs("numbers", ledger).pace()["sft"]
    tuning = {"model.path": TEACHER, "algorithm": "sft", "trainer.steps": TEACHER_STEPS, "actor.lr": 3e-5}
    yield "| Model | Score |\n|---|---|"
    yield f"| The teacher | {runs.score('teacher', tuning, 'test')['score']:.2f} |"
    teacher, steps = runs.folder / "teacher" / "model", round(STUDENT_SECONDS / sft_pace)
    scored = {"algorithm": "distill", "teacher.path": str(teacher)}

    def pace() -> dict[str, float]:
        run = runs.train("pace", scored | {"trainer.steps": 8, "actor.lr": 3e-5})
        runs.discard("pace")
        return {"distill": median(step["time/step_s"] for step in run.metrics)}

    length = {"trainer.steps": round(STUDENT_SECONDS / runs.once("pace", pace)["distill"])}
    imitating, records = Runs("numbers", ledger, "imitation"), runs.splits.others[: steps * PROMPTS_PER_STEP]

    def replies() -> dict[str, Any]:
        return {"replies": orarl.generate(teacher, [record["prompt"] for record in records])}

    written = imitating.once("replies", replies)["replies"]
    labelled = [record | {"oracle": reply} for record, reply in zip(records, written, strict=True)]
    imitating.splits = imitating.splits._replace(labelled=labelled)
    copying = {"algorithm": "sft", "trainer.steps": steps, "data.min_oracle_reward": None}
    for title, student in (
        ("`distill`", Arm(runs, "distill", lambda: scored | length)),
        ("`sft` on the teacher's greedy replies", Arm(imitating, "sft", lambda: copying)),
    ):
        yield f"| {title} | {Interval.of([student.tested(seed)['score'] for seed in SEEDS]):.2f} |"
