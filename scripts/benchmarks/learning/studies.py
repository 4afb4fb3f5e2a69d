"""Three further questions, each on one of the suite's problems. Each function yields the lines of a table."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from methods import PROMPTS_PER_STEP, SEEDS, Arm
from runs import Figures, Runs, median_step_seconds

import orarl
from orarl.algorithm.intervals import Interval, paired_difference

NO_MAXENT = math.inf  # as `maxent.tau`
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEACHER_STEPS = 45
STUDENT_TRAINING_S = 60


def study_slowness(figures_path: Path) -> Iterator[str]:
    """Show why `orarl` learns less than SFT where all samples fail. Every variant takes 25 steps, on one seed."""
    runs = Runs("timelines", figures_path)
    shared_settings = {"algorithm": "orarl", "trainer.steps": 25, "actor.lr": 1e-4, "trainer.seed": SEEDS[0]}
    variants: list[tuple[str, dict[str, Any]]] = [
        ("`orarl`", {}),
        ("`sft`", {"algorithm": "sft"}),
        ("`orarl` without its correction", {"algorithm.correction": False}),
        (
            "the same, with the oracle's advantage at 1",
            {"algorithm.correction": False, "algorithm.detached_oracle_match_best_min": 1.0},
        ),
    ]
    yield "| Method | Score | Training seconds |"
    yield "|---|---|---|"
    for index, (title, settings) in enumerate(variants):
        name = f"slowness{index}"
        figures = runs.score(name, shared_settings | settings, "tune")
        runs.delete_model(name)
        yield f"| {title} | {figures['score']:.2f} | {figures['seconds']:.0f} |"


def study_maxent(figures_path: Path) -> Iterator[str]:
    """Show whether MaxEnt raises pass@8. It acts only beside an oracle, so this trains on the labelled records."""
    runs = Runs("numbers", figures_path, study="maxent")
    runs.splits = runs.splits._replace(unlabelled=[])
    score_settings = {"validation.greedy_only": False, "reward.verdict": "is_between"}

    yield "| `maxent.tau` | Greedy | pass@8 | Against no MaxEnt |"
    yield "|---|---|---|---|"
    baseline_pass_at_8: dict = {}
    for tau in (NO_MAXENT, 1.0, 0.25):
        settings = {"algorithm": "orarl", "trainer.steps": 24, "actor.lr": 3e-5, "maxent.tau": tau}
        greedy_scores = []
        pass_at_8: dict = {}  # by seed
        for seed in SEEDS:
            name = f"{tau}-seed{seed}"
            figures = runs.score(name, settings | {"trainer.seed": seed}, "tune", **score_settings)
            runs.delete_model(name)
            greedy_scores.append(figures["score"])
            pass_at_8[seed] = figures["pass@8"]

        if tau == NO_MAXENT:
            baseline_pass_at_8 = pass_at_8
            gain = ""
        else:
            gain = f"{paired_difference(pass_at_8, baseline_pass_at_8):+.2f}"
        yield f"| {tau:g} | {mean(greedy_scores):.2f} | {mean(pass_at_8.values()):.2f} | {gain} |"


def study_distillation(figures_path: Path) -> Iterator[str]:
    """Show whether a small model learns more from a larger one's log-probs, or from its responses.

    The larger model is first tuned on the labels.
    """
    sft_step_s = Runs("numbers", figures_path).step_seconds()["sft"]
    runs = Runs("numbers", figures_path, study="distillation")
    teacher_settings = {"model.path": TEACHER, "algorithm": "sft", "trainer.steps": TEACHER_STEPS, "actor.lr": 3e-5}
    teacher_score = runs.score("teacher", teacher_settings, "test")["score"]
    teacher = runs.folder / "teacher" / "model"
    students = [
        ("`distill`", _distilling_student(runs, teacher)),
        ("`sft` on the teacher's greedy responses", _imitating_student(figures_path, teacher, sft_step_s)),
    ]

    yield "| Model | Score |"
    yield "|---|---|"
    yield f"| The teacher | {teacher_score:.2f} |"
    for title, student in students:
        scores = [student.test(seed)["score"] for seed in SEEDS]
        yield f"| {title} | {Interval.of(scores):.2f} |"


def _distilling_student(runs: Runs, teacher: Path) -> Arm:
    settings: dict[str, Any] = {"algorithm": "distill", "teacher.path": str(teacher)}

    def time_steps() -> Figures:
        run = runs.train("pace", settings | {"trainer.steps": 8, "actor.lr": 3e-5})
        runs.delete_model("pace")
        return {"distill": median_step_seconds(run)}

    step_s = runs.measure_once("pace", time_steps)["distill"]
    steps = round(STUDENT_TRAINING_S / step_s)
    return Arm(runs, "distill", lambda: settings | {"trainer.steps": steps})


def _imitating_student(figures_path: Path, teacher: Path, sft_step_s: float) -> Arm:
    """Return an arm that takes one epoch of SFT on the teacher's responses, right or wrong."""
    runs = Runs("numbers", figures_path, study="imitation")
    steps = round(STUDENT_TRAINING_S / sft_step_s)
    records = runs.splits.unlabelled[: steps * PROMPTS_PER_STEP]

    def generate_responses() -> Figures:
        return {"replies": orarl.generate(teacher, [record["prompt"] for record in records])}

    responses = runs.measure_once("replies", generate_responses)["replies"]
    labelled = [record | {"oracle": response} for record, response in zip(records, responses, strict=True)]
    runs.splits = runs.splits._replace(labelled=labelled)
    return Arm(runs, "sft", lambda: {"algorithm": "sft", "trainer.steps": steps, "data.min_oracle_reward": None})


STUDIES = {"slowness": study_slowness, "maxent": study_maxent, "distillation": study_distillation}
