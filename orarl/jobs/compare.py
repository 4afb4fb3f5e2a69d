"""Train the arms of a comparison. Each run is an ordinary run folder, and a finished one is not trained again."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orarl.config.schema import Config
from orarl.errors import InputError, RunError, suggest
from orarl.reporting.arm_table import ArmTable
from orarl.reporting.page import render
from orarl.reporting.runs import RunLog, read_run
from orarl.runtime import atomic
from orarl.runtime.digests import digest
from orarl.trainer.build import prepare_run
from orarl.trainer.run.changes import Part
from orarl.trainer.run.fingerprint import RunContents, run_fingerprint
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import COMPARED_FILE, RunFingerprint
from orarl.trainer.run.migrations.fingerprints import is_same_comparison_run
from orarl.trainer.trainer import train

logger = logging.getLogger(__name__)

FORMAT = 2
WEIGHT_FOLDERS = ("checkpoints", "model", "adapter", "base")
REPORT_STEPS = 4
REPORT_GROUPS = 4


class ArmPlan(NamedTuple):
    """What checking an arm has found. It is the same for all of the arm's seeds."""

    description: dict[str, Any]  # what COMPARED_FILE holds once a run is done
    validation_digest: str
    reward_digest: str


class Comparison:
    """Trains the runs, and keeps `comparison.md` and `report.html` in the folder up to date.

    `arms` holds each arm's config for each seed. The constructor checks every arm, so that none fails hours later.
    """

    def __init__(self, folder: Path, arms: Mapping[str, Sequence[Config]], baseline: str, metric: str) -> None:
        if baseline not in arms:
            raise InputError(f"--baseline {baseline} is not one of the arms: {', '.join(arms)}.")
        if not metric.startswith("val/"):
            raise InputError(f"--metric {metric} is not of validation. Use one such as val/score or val/pass@8.")
        if RunFolder(folder).exists():
            raise InputError(f"trainer.output_dir={folder} is a run's folder. Choose one for the comparison.")
        self.folder = folder
        self.arms = arms
        self.baseline = baseline
        self.metric = metric
        self.plans = {name: _check_arm(name, configs) for name, configs in arms.items()}
        self._check_comparable()
        self.finished_runs: dict[str, list[Path]] = {name: [] for name in arms}
        self.table: ArmTable | None = None

    def _check_comparable(self) -> None:
        if len({plan.validation_digest for plan in self.plans.values()}) > 1:
            raise InputError("The arms have different validation records. Give them the same data.val_files.")
        if self.metric == "val/score" and len({plan.reward_digest for plan in self.plans.values()}) > 1:
            raise InputError(
                "The arms' rewards differ, so their val/score cannot be compared. Name a metric that means the same in "
                "all, as in --metric val/greedy_pass@1."
            )

    def run(self, discard_weights: bool) -> None:
        """Train the unfinished runs. If any fails, the others still train, and `RunError` is raised at the end."""
        failed_runs = []
        # Going seed by seed leaves the arms with equally many runs if the comparison is cut short.
        for configs_of_seed in zip(*self.arms.values(), strict=True):
            for name, config in zip(self.arms, configs_of_seed, strict=True):
                try:
                    self._complete_run(name, config, discard_weights)
                except RunError as error:
                    run_name = _run_folder(config).path.name
                    logger.error("%s failed: %s", run_name, error)
                    failed_runs.append(run_name)
        self._write_results()
        if failed_runs:
            raise RunError(f"{', '.join(failed_runs)} failed, as logged above. The same command tries them again.")

    def _complete_run(self, name: str, config: Config, discard_weights: bool) -> None:
        run = _run_folder(config)
        description = self.plans[name].description
        needs_training = _stored_description(run) != description
        if needs_training:
            logger.info("\nTraining %s.", run.path.name)
            train(config)

        last_metrics = run.history()[-1]
        if "val/score" not in last_metrics:
            raise RunError("its last validation has no score, as the reward failed.")
        _store_description(run, description)
        if self.metric not in last_metrics:
            known = [key for key in last_metrics if key.startswith("val/")]
            raise InputError(f"--metric {self.metric} is not one of {', '.join(known)}.{suggest(self.metric, known)}")

        if discard_weights:
            for folder_name in WEIGHT_FOLDERS:
                atomic.remove_folder(run.path / folder_name)
        self.finished_runs[name].append(run.path)
        if needs_training:
            self._write_results()

    def _write_results(self) -> None:
        runs_by_arm = {}
        all_runs: list[RunLog] = []
        for name, paths in self.finished_runs.items():
            if paths:
                runs_by_arm[name] = [read_run(path, path.name) for path in paths]
                all_runs += runs_by_arm[name]
        if not all_runs:
            return
        self.table = ArmTable(runs_by_arm, self.baseline, self.metric, len(self.arms), len(self.arms[self.baseline]))
        atomic.write_text(self.folder / "comparison.md", self.table.as_markdown() + "\n")
        page = render(all_runs, steps=REPORT_STEPS, groups=REPORT_GROUPS, comparison=self.table)
        atomic.write_text(self.folder / "report.html", page)

    def summary(self) -> str:
        """Return the table of the runs that have finished, or an empty string if none has."""
        if self.table is None:
            return ""
        return f"\n{self.table.as_markdown()}\n\nReport: {self.folder / 'report.html'}"


def _check_arm(name: str, configs: Sequence[Config]) -> ArmPlan:
    """Make every check of the arm that needs no weights."""
    config = configs[0]
    if config.trainer.dry_run:
        raise InputError("trainer.dry_run is for orarl train. A comparison checks every arm before it trains.")
    logger.info("Checking %s.", name)
    # With a fixed seed, the description does not depend on which of the seeds comes first.
    with prepare_run(config.with_settings({"trainer.seed": 0})) as prepared:
        contents = prepared.contents()
        steps = prepared.total_steps
        fingerprint = run_fingerprint(contents)
    if Part.VALIDATION not in fingerprint.may_change:
        raise InputError(f"{name} has no validation records to be scored on. Set data.val_files.")

    description = {
        "format": FORMAT,
        "steps": steps,
        "scoring": [config.validation.greedy_only, config.validation.k],
        **fingerprint.to_json(),
    }
    for seed_config in configs:
        _upgrade_description(_run_folder(seed_config), description, contents, fingerprint)

    records = [example.record for example in contents.validation.examples]
    reward_settings = [
        value for key, value in fingerprint.must_match.items() if key.startswith(("reward.", "validation.reward"))
    ]
    return ArmPlan(
        description,
        validation_digest=digest([(record.text, str(record.answer)) for record in records]),
        reward_digest=digest([fingerprint.may_change[Part.REWARD_CODE], reward_settings]),
    )


def _run_folder(config: Config) -> RunFolder:
    return RunFolder(Path(str(config.trainer.output_dir)))


def _stored_description(run: RunFolder) -> dict[str, Any] | None:
    path = run.path / COMPARED_FILE
    return json.loads(path.read_bytes()) if path.exists() else None


def _store_description(run: RunFolder, description: dict[str, Any]) -> None:
    atomic.write_text(run.path / COMPARED_FILE, atomic.to_json(description))


def _upgrade_description(
    run: RunFolder, description: dict[str, Any], contents: RunContents, fingerprint: RunFingerprint
) -> None:
    """Keep a run that an earlier release finished as finished. It may have no weights left to resume from."""
    stored = _stored_description(run)
    if stored is None or stored["format"] == FORMAT:
        return
    if stored["steps"] != description["steps"] or stored["scoring"] != description["scoring"]:
        return
    if is_same_comparison_run(run, stored, contents, fingerprint):
        _store_description(run, description)
