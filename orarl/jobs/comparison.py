"""Run the arms of a comparison. Each run is an ordinary run folder, and one that is finished is not opened again."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.errors import InputError, RunError, suggest
from orarl.runtime import atomic
from orarl.trainer.run import migrations
from orarl.trainer.run.fingerprint import RunContents, RunFingerprint, digest, run_fingerprint
from orarl.trainer.run.folder import RunFolder

logger = logging.getLogger(__name__)
FORMAT = 2
FINISHED = "compared.json"  # in a run's folder: what it was trained and scored with
VALIDATIONS = 4  # during a run whose trainer.val_every is unset, for the curve of score against time


class Comparison:
    """`arms` holds each arm's config for each seed."""

    def __init__(self, folder: Path, arms: Mapping[str, Sequence[Config]], baseline: str, metric: str) -> None:
        if baseline not in arms:
            raise InputError(f"--baseline {baseline} is not one of the arms: {', '.join(arms)}.")
        if not metric.startswith("val/"):
            raise InputError(f"--metric {metric} is not of validation. Use one such as val/score or val/pass@8.")
        self.folder, self.arms, self.baseline, self.metric = folder, arms, baseline, metric
        self.recipes = self._check()
        self.finished: dict[str, list[Path]] = {name: [] for name in arms}
        self.table = ""

    def _check(self) -> dict[str, dict[str, Any]]:
        """Every arm passes its checks before the first one trains. Returns what each one's runs are made of."""
        from orarl.trainer import build
        from orarl.trainer.run.checkpoints import REWARD, VALIDATION

        if (self.folder / "run.json").exists():
            raise InputError(f"trainer.output_dir={self.folder} is a run's folder. Choose one for the comparison.")
        recipes, yardsticks = {}, set()
        for name, configs in self.arms.items():
            config = configs[0]
            if config.trainer.dry_run:
                raise InputError("trainer.dry_run is for orarl.main. A comparison checks every arm before it trains.")
            logger.info("Checking %s.", name)
            with build.planned(config.with_settings({"trainer.seed": 0})) as plan:
                contents, steps = plan.contents(), plan.step.context.steps
                identity = run_fingerprint(contents)
            questions = digest([(e.record.text, str(e.record.answer)) for e in contents.validation.examples])
            if VALIDATION not in identity.watched:
                raise InputError(f"{name} has no validation records to be scored on. Set data.val_files.")
            scoring = [config.validation.greedy_only, config.validation.k]
            recipes[name] = {"format": FORMAT, "steps": steps, "scoring": scoring, **identity._asdict()}
            for run in (RunFolder(Path(str(seed.trainer.output_dir))) for seed in configs):
                _upgrade_marker(run, recipes[name], contents, identity)
            reward = [identity.watched[REWARD], *(v for key, v in identity.fixed.items() if key.startswith("reward."))]
            yardsticks.add((questions, *reward * (self.metric == "val/score")))
        if len({questions for questions, *_ in yardsticks}) > 1:
            raise InputError("The arms have different validation records. Give them the same data.val_files.")
        if len(yardsticks) > 1:
            raise InputError(
                "The arms' rewards differ, so their val/score cannot be compared. Name a metric that means the same in "
                "all, as in --metric val/greedy_pass@1."
            )
        return recipes

    def run(self, discard_weights: bool) -> None:
        """Seed by seed, so that a comparison that is cut short is still even. A run that fails does not end it."""
        failures = []
        for configs in zip(*self.arms.values(), strict=True):
            for name, config in zip(self.arms, configs, strict=True):
                run = RunFolder(Path(str(config.trainer.output_dir)))
                try:
                    trained = self._finish(name, config, run)
                except RunError as error:
                    logger.error("%s failed: %s", run.path.name, error)
                    failures.append(run.path.name)
                    continue
                for part in ("checkpoints", "model", "adapter", "base") if discard_weights else ():
                    atomic.remove_folder(run.path / part)
                self.finished[name].append(run.path)
                if trained:
                    self._report()
        self._report()
        if failures:
            raise RunError(f"{', '.join(failures)} failed, as logged above. The same command tries them again.")

    def _finish(self, name: str, config: Config, run: RunFolder) -> bool:
        """Returns whether there was anything left to do."""
        from orarl.trainer import build

        recipe, marker = self.recipes[name], run.path / FINISHED
        if unfinished := not marker.exists() or json.loads(marker.read_bytes()) != recipe:
            logger.info("\nTraining %s.", run.path.name)
            if not config.trainer.val_every and "trainer.val_every" not in config.given:
                config = config.with_settings({"trainer.val_every": math.ceil(recipe["steps"] / VALIDATIONS)})
            build.train(config)
        last = run.history()[-1]
        if "val/score" not in last:
            raise RunError("its last validation has no score, as the reward failed.")
        atomic.write_text(marker, atomic.to_json(recipe))
        if self.metric not in last:
            known = [key for key in last if key.startswith("val/")]
            raise InputError(f"--metric {self.metric} is not one of {', '.join(known)}.{suggest(self.metric, known)}")
        return unfinished

    def _report(self) -> None:
        from orarl.reporting.comparison import summarise
        from orarl.reporting.page import render
        from orarl.reporting.runs import read_run

        families = {
            name: [read_run(path, path.name) for path in paths] for name, paths in self.finished.items() if paths
        }
        if not families:
            return
        summary = summarise(families, self.baseline, self.metric)
        self.table = summary.text()
        atomic.write_text(self.folder / "comparison.md", self.table + "\n")
        runs = [run for family in families.values() for run in family]
        atomic.write_text(self.folder / "report.html", render(runs, steps=4, groups=4, comparison=summary))

    def summary(self) -> str:
        return self.table and f"\n{self.table}\n\nReport: {self.folder / 'report.html'}"


def _upgrade_marker(run: RunFolder, recipe: dict[str, Any], contents: RunContents, identity: RunFingerprint) -> None:
    """A finished run of an earlier release stays finished, as its weights may have been discarded."""
    marker = run.path / FINISHED
    saved = json.loads(marker.read_bytes()) if marker.exists() else recipe
    if saved["format"] == FORMAT or (saved["steps"], saved["scoring"]) != (recipe["steps"], recipe["scoring"]):
        return
    if migrations.is_same_comparison_run(run, saved, contents, identity):
        atomic.write_text(marker, atomic.to_json(recipe))
