"""Read run folders, without locking or changing them, and sort them into families that differ only by seed."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orarl.errors import InputError
from orarl.runtime import redaction
from orarl.trainer.run.folder import RunFolder

SEED = "trainer.seed"


@dataclass
class Run:
    """What the report shows of one run folder."""

    name: str
    path: Path
    settings: dict[str, str]
    history: list[dict[str, Any]]


def find_runs(paths: Sequence[Path]) -> list[Run]:
    folders = []
    for path in paths:
        found = [path] if (path / "run.json").is_file() else sorted(marker.parent for marker in path.glob("*/run.json"))
        if not found:
            raise InputError(f"{path} is not a run folder, and holds none. Name a run's trainer.output_dir.")
        # Of a sweep, a job that has only just taken its folder has nothing to show.
        folders += [folder.resolve() for folder in found if len(found) == 1 or (folder / "config.yaml").exists()]
    if not folders:
        raise InputError(f"No run in {paths[0]} has started yet. Try again in a moment.")
    common = os.path.commonpath([folder.parent for folder in folders])
    return [read_run(folder, str(folder.relative_to(common))) for folder in dict.fromkeys(folders)]


def read_run(path: Path, name: str) -> Run:
    folder = RunFolder(path)
    folder.check_format()
    try:
        settings = dict(_flat(_without_secrets(yaml.safe_load((path / "config.yaml").read_bytes()))))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise InputError(
            f"{path / 'config.yaml'} cannot be read: {error}. Restore it, or leave this run out."
        ) from error
    settings.pop("trainer.output_dir", None)
    return Run(name, path, settings, folder.history())


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """A run of format 1 has them in its config, and may have them in its samples."""
    redaction.learn(settings)
    return redaction.hide(settings)


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def families(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By label. Two runs with one seed are repeats, not a spread, and stay apart."""
    found: list[list[Run]] = []
    for run in runs:
        kin = (f for f in found if all(differences([run, other]) == [SEED] for other in f))
        if (family := next(kin, None)) is None:
            found.append([run])
        else:
            family.append(run)
    return {f[0].name + (f" (mean of {len(f)} seeds)" if len(f) > 1 else ""): f for f in found}


def differences(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
