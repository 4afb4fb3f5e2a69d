"""The methods that the suite compares. Each gets equal training time, a search of three rates, and three seeds."""

from collections.abc import Callable
from typing import Any

from runs import Figures, Runs

from orarl.trainer.schedule import automatic_sft_steps

SEEDS = (1, 2, 3)
LEARNING_RATES = (1e-5, 3e-5, 1e-4)
METHOD_TITLES = {"sft": "`sft`", "grpo": "`grpo`", "sft_grpo": "SFT, then `grpo`", "orarl": "`orarl`", "auto": "`auto`"}
PROMPTS_PER_STEP = 4
TRAINING_S = 240  # for every method on every problem


class Arm:
    """One method on one problem. Its learning rate is chosen on the split to tune on, and only then is it tested.

    `get_settings` is a function, because the settings may depend on another arm's runs, which may not be needed.
    """

    def __init__(self, runs: Runs, name: str, get_settings: Callable[[], dict[str, Any]]) -> None:
        self.runs = runs
        self.name = name
        self.get_settings = get_settings

    def best_learning_rate(self) -> float:
        """Return the rate that scores best with the first seed, and delete the models of the other rates."""
        seed = SEEDS[0]
        scores = {}
        for rate in LEARNING_RATES:
            figures = self._score(rate, seed, "tune")
            scores[rate] = figures["score"]
            if figures["score"] == 1 or figures.get("updates") == 0:  # then no other rate can do better
                break
        best_rate = max(scores, key=lambda rate: scores[rate])
        for rate in scores:
            if rate != best_rate:
                self.runs.delete_model(self._run_name(rate, seed))
        return best_rate

    def test(self, seed: int) -> Figures:
        """Return the figures on the test split of the run with this seed and the best rate."""
        rate = self.best_learning_rate()
        figures = self._score(rate, seed, "test")
        self.runs.delete_model(self._run_name(rate, seed))
        return figures

    def _score(self, rate: float, seed: int, split: str) -> Figures:
        settings = self.get_settings() | {"actor.lr": rate, "trainer.seed": seed}
        return self.runs.score(self._run_name(rate, seed), settings, split)

    def _run_name(self, rate: float, seed: int) -> str:
        return f"{self.name}-{rate:g}-seed{seed}"


def make_arm(runs: Runs, method: str) -> Arm:
    """Return a method's arm, with as many steps as fit in the training time.

    Where `auto` comes to the very run of a baseline, that baseline's arm is returned, so the run is not made twice.
    """
    step_s = runs.step_seconds()
    all_sft_steps = round(TRAINING_S / step_s["sft"])
    half_sft_steps = round(TRAINING_S / 2 / step_s["sft"])

    if method == "sft":
        return Arm(runs, method, lambda: {"algorithm": method, "trainer.steps": all_sft_steps})
    if method in ("grpo", "orarl"):
        # An RL step is charged at the faster of its two timings, so that no baseline is short of time.
        steps = round(TRAINING_S / min(step_s[method], step_s[f"{method}-tuned"]))
        return Arm(runs, method, lambda: {"algorithm": method, "trainer.steps": steps})
    if method == "sft_grpo":
        settings = {"algorithm": "grpo", "trainer.sft_steps": half_sft_steps}
        return _two_phase_arm(runs, method, settings, half_sft_steps)

    sft_steps = automatic_sft_steps(len(runs.splits.labelled), PROMPTS_PER_STEP)
    if sft_steps == half_sft_steps:
        return make_arm(runs, "sft_grpo")
    if sft_steps >= all_sft_steps:
        return make_arm(runs, "sft")
    return _two_phase_arm(runs, method, {"algorithm": "auto"}, sft_steps)


def _two_phase_arm(runs: Runs, method: str, settings: dict[str, Any], sft_steps: int) -> Arm:
    """Return an arm that takes supervised steps at the best rate of `sft`, and spends the time that is left on RL."""
    step_s = runs.step_seconds()
    remaining_s = TRAINING_S - sft_steps * step_s["sft"]
    total_steps = sft_steps + round(remaining_s / step_s["grpo-tuned"])

    def get_settings() -> dict[str, Any]:
        sft_rate = make_arm(runs, "sft").best_learning_rate()
        return settings | {"trainer.steps": total_steps, "trainer.sft_lr": sft_rate}

    return Arm(runs, method, get_settings)
