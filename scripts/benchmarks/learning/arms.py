"""Train and test the suite's arms. Each figure is written down when it is known, and is never measured again."""

import json
import shutil
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from problems import PROBLEMS, Records

import orarl
from orarl.runtime import atomic
from orarl.runtime.grouping import group_rows
from orarl.trainer.run.best import latest_tie_position
from orarl.trainer.run.folder import RunFolder, prompt_ids_of, scores_of

Figures = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS = (1, 2, 3)
SFT_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)
SFT_SHARE = 1 / 3  # of the time of an arm that goes on with RL
BASELINE_SETTINGS = {"data.prompts_per_step": 16, "actor.lr_schedule": "linear", "validation.before_training": False}
RL_SETTINGS = {"actor.lr": 2e-5, "actor.warmup_steps": 8}  # those of `auto`
# Unlike `algorithm=sft`, supervised first steps leave out the records whose label is a bare answer.
ONLY_SFT = {"algorithm": "grpo", "trainer.sft_steps": 100_000}


class Arms:
    """The runs of one problem. Their figures go into one JSON file of `figures_folder`, and they into `runs_folder`."""

    def __init__(self, name: str, figures_folder: Path, runs_folder: Path) -> None:
        self.problem = PROBLEMS[name]
        self.figures_file = figures_folder / f"{name}.json"
        self.runs_folder = runs_folder / name

    def measure(self, seed: int, arms: Collection[str]) -> None:
        """Train and test each of these arms that has no figures for this seed yet."""
        trainers = {
            "short_sft": lambda: self._short_sft(self._short_rate(), seed),
            "sft": lambda: self._sft(seed),
            "grpo": lambda: self._later_unless_worse(self._rl_after_sft("grpo", seed), seed),
            "orarl": lambda: self._later_unless_worse(self._rl_after_sft("orarl", seed), seed),
            "auto": lambda: self._train(f"auto-{seed}", seed, self.problem.minutes, {}),
        }
        if not self.problem.sft_levels_off and seed != SEEDS[0]:
            trainers = {arm: trainers[arm] for arm in ("sft", "auto")}  # the others end SFT early, and lose by far
        for arm, train in trainers.items():
            if arm in arms:
                self._once(f"{arm}-{seed}", partial(self._test, train))
        if all(f"{arm}-{seed}" in self.figures() for arm in trainers):
            for folder in self.runs_folder.glob(f"*-{seed}"):
                shutil.rmtree(folder)

    def figures(self) -> dict[str, Figures]:
        """Return all that has been measured, by arm and seed."""
        return json.loads(self.figures_file.read_bytes()) if self.figures_file.exists() else {}

    @cached_property
    def _records(self) -> tuple[Records, Records]:
        return self.problem.make_records()

    def _whole_rate(self) -> float:
        """Return the rate for SFT that takes all the time. If it is still learning then, a lower one may be better."""
        rate = self._short_rate()
        if self.problem.sft_levels_off:
            return rate
        lower_rate = SFT_RATES[max(0, SFT_RATES.index(rate) - 1)]
        return max(rate, lower_rate, key=self._score_of_whole_run)

    def _short_rate(self) -> float:
        """Return a rate whose short run validates better than those of both its neighbours, on the first seed."""
        position = len(SFT_RATES) // 2
        while True:
            best = max(SFT_RATES[max(0, position - 1) : position + 2], key=self._score_of_short_run)
            if best == SFT_RATES[position]:
                return best
            position = SFT_RATES.index(best)

    def _score_of_short_run(self, rate: float) -> float:
        return self._once(f"rate-{rate:g}", lambda: {"score": self._short_sft(rate, SEEDS[0]).score})["score"]

    def _score_of_whole_run(self, rate: float) -> float:
        return self._once(f"whole-rate-{rate:g}", lambda: {"score": self._whole_sft(rate, SEEDS[0]).score})["score"]

    def _short_sft(self, rate: float, seed: int) -> orarl.Run:
        settings = BASELINE_SETTINGS | ONLY_SFT | {"trainer.sft_lr": rate}
        return self._train(f"short-sft-{rate:g}-{seed}", seed, SFT_SHARE * self.problem.minutes, settings)

    def _whole_sft(self, rate: float, seed: int) -> orarl.Run:
        settings = BASELINE_SETTINGS | ONLY_SFT | {"trainer.sft_lr": rate}
        return self._train(f"sft-{rate:g}-{seed}", seed, self.problem.minutes, settings)

    def _sft(self, seed: int) -> orarl.Run:
        run = self._whole_sft(self._whole_rate(), seed)
        return self._later_unless_worse(run, seed) if self.problem.sft_levels_off else run

    def _rl_after_sft(self, method: str, seed: int) -> orarl.Run:
        start = self._short_sft(self._short_rate(), seed)
        settings = BASELINE_SETTINGS | RL_SETTINGS | {"algorithm": method}
        minutes = (1 - SFT_SHARE) * self.problem.minutes
        return self._train(f"{method}-{seed}", seed, minutes, settings, model=str(start.model))

    def _later_unless_worse(self, run: orarl.Run, seed: int) -> orarl.Run:
        """Choose between the short SFT and a longer run on the validation records, as a run does between its steps."""
        runs = [self._short_sft(self._short_rate(), seed), run]
        answers = [_exported_answers(candidate) for candidate in runs]
        return runs[latest_tie_position(list(map(scores_of, answers)), prompt_ids_of(answers[0]))]

    def _train(self, name: str, seed: int, minutes: float, settings: dict[str, Any], model: str = MODEL) -> orarl.Run:
        folder = self.runs_folder / name
        if (folder / "model").exists():
            return orarl.Run(folder)
        settings = self.problem.settings | settings | {"trainer.seed": seed, "trainer.minutes": minutes}
        run = orarl.train(model, self._records[0], output_dir=folder, settings=settings)
        shutil.rmtree(run.path / "checkpoints")
        return run

    def _test(self, train: Callable[[], orarl.Run]) -> Figures:
        """Train a run. Return its score on each test prompt, and what it spent."""
        run = train()
        records = self._records[1]
        folder = run.path / "test"
        if not (folder / "evaluation.json").exists():
            orarl.score(run.model, records, output_dir=folder, settings=self.problem.settings)
        predictions = [json.loads(line) for line in (folder / "predictions.jsonl").read_bytes().splitlines()]
        rewards = scores_of(predictions)
        assert len(rewards) == len(records)
        by_prompt = group_rows([record["prompt"] for record in records]).values()
        steps = [row for row in run.metrics if row["step"]]
        return {
            "run": run.path.name,
            "sft_steps": sum("reward/mean" not in row for row in steps),
            "rl_steps": sum("reward/mean" in row for row in steps),
            "seconds": round(sum(row["time/step_s"] for row in steps)),
            "validations": {row["step"]: round(row["val/score"], 3) for row in run.metrics if "val/score" in row},
            "benchmark": json.loads((folder / "evaluation.json").read_bytes())["benchmark"],
            "scores": [round(fmean(rewards[row] for row in rows), 3) for rows in by_prompt],
        }

    def _once(self, key: str, measure: Callable[[], Figures]) -> Figures:
        if key not in self.figures():
            measured = measure()
            figures = self.figures() | {key: measured}  # read again, as `measure` may have added others
            lines = [
                f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in figures.items()
            ]
            self.figures_file.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(self.figures_file, "{\n" + ",\n".join(lines) + "\n}\n")
        return self.figures()[key]


def _exported_answers(run: orarl.Run) -> list[dict[str, Any]]:
    folder = RunFolder(run.path)
    step = folder.exported_step()
    assert step is not None
    return folder.answers(step)
