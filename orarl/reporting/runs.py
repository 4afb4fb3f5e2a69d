"""Read run folders without locking or changing them, and group the runs that differ only by their seed."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml

from orarl import redaction
from orarl.errors import InputError
from orarl.trainer.logs.progress import has_samples
from orarl.trainer.run.folder import RunFolder

SEED = "trainer.seed"
STEP_TIME = "time/step_s"


@dataclass
class RunLog:
    """The settings and the metrics of one run, as they were when its folder was read."""

    name: str
    path: Path
    settings: dict[str, str]  # as text, by dotted key
    history: list[dict[str, Any]]  # each step's metrics

    def series(self, metric: str) -> dict[int, float]:
        """Return a metric's value at each step that has a finite one."""
        return {row["step"]: row[metric] for row in self.history if isinstance(row.get(metric), int | float)}

    @property
    def last_supervised_step(self) -> int:
        """Return the step with which the run's supervised start ends, or 0 if it began with RL."""
        steps = (row for row in self.history if STEP_TIME in row)
        return max((row["step"] for row in takewhile(lambda row: not has_samples(row), steps)), default=0)

    @property
    def training_seconds(self) -> float:
        """Return the time of all steps, which leaves out start-up, validation and saving."""
        return sum(self.series(STEP_TIME).values())


def find_runs(paths: Sequence[Path]) -> list[RunLog]:
    """Read the runs at these paths, each a run folder or a folder of them. They are named by where they differ."""
    folders = []
    for path in paths:
        folders += [folder.resolve() for folder in _run_folders(path)]
    if not folders:
        raise InputError(f"No run in {paths[0]} has started yet. Try again in a moment.")
    common_parent = os.path.commonpath([folder.parent for folder in folders])
    return [read_run(folder, str(folder.relative_to(common_parent))) for folder in dict.fromkeys(folders)]


def _run_folders(path: Path) -> list[Path]:
    if RunFolder(path).exists():
        return [path]
    folders = sorted(file.parent for file in path.glob("*/run.json"))
    if not folders:
        raise InputError(f"{path} is not a run folder, and holds none. Name a run's trainer.output_dir.")
    if len(folders) == 1:
        return folders
    # In a sweep, a job that has only just claimed its folder has nothing to show.
    return [folder for folder in folders if (folder / "config.yaml").exists()]


def read_run(path: Path, name: str) -> RunLog:
    """Read one run folder, with the secrets in its settings hidden."""
    folder = RunFolder(path)
    folder.check_format()
    config_file = path / "config.yaml"
    try:
        tree = yaml.safe_load(config_file.read_bytes())
        redaction.register_setting(
            tree
        )  # An old run has its secrets in its config, and may have them in its samples too.
        settings = _flatten(redaction.hide(tree))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise InputError(f"{config_file} cannot be read: {error}. Restore it, or leave this run out.") from error
    settings.pop("trainer.output_dir", None)  # It would make every two runs differ.
    return RunLog(name, path, settings, folder.history())


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, str]:
    settings: dict[str, str] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            settings |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            settings[f"{prefix}{key}"] = value
        else:
            settings[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False)
    return settings


def group_seeds(runs: Sequence[RunLog]) -> dict[str, list[RunLog]]:
    """Group the runs that differ only by their seed, and return the groups by their label in a legend.

    Two runs with the same seed stay apart, because their difference is not the spread over seeds.
    """
    groups: list[list[RunLog]] = []
    for run in runs:
        for group in groups:
            if all(differing_keys([run, member]) == [SEED] for member in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return {_label(group): group for group in groups}


def _label(group: Sequence[RunLog]) -> str:
    if len(group) == 1:
        return group[0].name
    return f"{group[0].name} (mean of {len(group)} seeds)"


def setting_keys(runs: Sequence[RunLog]) -> list[str]:
    """List the keys that any of the runs has, in the order of their configs."""
    settings: dict[str, str] = {}
    for run in runs:
        settings |= run.settings
    return list(settings)


def differing_keys(runs: Sequence[RunLog]) -> list[str]:
    """List the keys whose value is not the same in all of the runs."""
    return [key for key in setting_keys(runs) if len({run.settings.get(key) for run in runs}) > 1]


def metric_names(runs: Sequence[RunLog]) -> list[str]:
    """List the metrics that any of the runs has logged, in the order of their first appearance."""
    metrics: dict[str, Any] = {}
    for run in runs:
        for row in run.history:
            metrics |= row
    return [name for name in metrics if name != "step"]
