"""What is compared, and how: equal training time, a search of three rates on one seed, and then three seeds."""

from collections.abc import Callable
from typing import Any

from runs import Figures, Runs

from orarl.trainer.schedule import automatic_sft_steps

SEEDS, RATES = (1, 2, 3), (1e-5, 3e-5, 1e-4)
METHODS = {"sft": "`sft`", "grpo": "`grpo`", "sft_grpo": "SFT, then `grpo`", "orarl": "`orarl`", "auto": "`auto`"}
PROMPTS_PER_STEP = 4
SECONDS = 240  # of training, for every method on every problem


class Arm:
    """One method on one problem. Its rate is the best on the split to tune on, and only then is it tested."""

    def __init__(self, runs: Runs, name: str, settings: Callable[[], dict[str, Any]]) -> None:
        self.runs, self.name, self.settings = runs, name, settings

    def _run(self, rate: float, seed: int) -> str:
        return f"{self.name}-{rate:g}-seed{seed}"

    def score(self, rate: float, seed: int, split: str) -> Figures:
        return self.runs.score(self._run(rate, seed), self.settings() | {"actor.lr": rate, "trainer.seed": seed}, split)

    def rate(self) -> float:
        scores = {}
        for rate in RATES:
            figures = self.score(rate, SEEDS[0], "tune")
            scores[rate] = figures["score"]
            if figures["score"] == 1 or figures.get("updates") == 0:  # then no other rate can do better
                break
        best = max(scores, key=scores.__getitem__)
        for rate in set(scores) - {best}:
            self.runs.discard(self._run(rate, SEEDS[0]))
        return best

    def tested(self, seed: int) -> Figures:
        figures = self.score(rate := self.rate(), seed, "test")
        self.runs.discard(self._run(rate, seed))
        return figures


def arm(runs: Runs, method: str) -> Arm:
    """Where `auto` comes to the very run of a baseline, that is not made twice."""
    pace = runs.pace()
    half = round(SECONDS / 2 / pace["sft"])
    # An RL step is charged at its faster pace, so that no baseline is short of time.
    steps = {name: round(SECONDS / min(pace[name], pace[f"{name}-tuned"])) for name in ("grpo", "orarl")}
    steps["sft"] = round(SECONDS / pace["sft"])
    if method in steps:
        return Arm(runs, method, lambda: {"algorithm": method, "trainer.steps": steps[method]})
    supervised = automatic_sft_steps(len(runs.splits.labelled), PROMPTS_PER_STEP) if method == "auto" else half
    if method == "auto" and (supervised >= steps["sft"] or supervised == half):
        return arm(runs, "sft_grpo" if supervised == half else "sft")
    first = {"algorithm": "auto"} if method == "auto" else {"algorithm": "grpo", "trainer.sft_steps": half}
    total = supervised + round((SECONDS - supervised * pace["sft"]) / pace["grpo-tuned"])
    return Arm(runs, method, lambda: first | {"trainer.steps": total, "trainer.sft_lr": arm(runs, "sft").rate()})
