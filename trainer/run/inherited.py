"""The settings that a command takes from a run folder: its own with `--resume`, or its parent's in a branch."""

import re
from pathlib import Path
from typing import Any

from orarl.config.help import groups
from orarl.config.recipes import method_settings
from orarl.config.schema import KEYS, Config
from orarl.data.entries import path_of
from orarl.errors import InputError
from orarl.runtime import redaction
from orarl.trainer.run import checkpoint_ref
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.pinned_defaults import kept_by
from orarl.trainer.run.provenance import with_recorded_files

OF_ONE_COMMAND = "trainer.output_dir", "trainer.dry_run"
NOT_IN_A_BRANCH = "trainer.start_from", "trainer.export"
LENGTH = {"trainer.steps", "trainer.epochs"}


def saved_settings(run: RunFolder, keys: list[str]) -> dict[str, Any]:
    """What the run trained with. Secrets are read from the environment again."""
    if not (run.path / "config.yaml").is_file():
        raise InputError(f"{run.path} has no config.yaml. Name the folder of a run that has started.")
    saved = run.settings(keys, resolve=True)
    for variable in re.findall(r"\$\{oc\.env:(\w+)", str(run.settings(keys))):
        redaction.learn_variable(variable)
    if (method := run.settings(["algorithm.name"]).get("algorithm.name")) in groups()["algorithm"]:
        saved = {key: value for key, value in method_settings(method).items() if key in keys} | saved
    return saved | {key: used for key, (asked, used) in kept_by(run).items() if saved.get(key, ...) == asked}


def inherited(config: Config, resume: bool) -> tuple[RunFolder, dict[str, Any]]:
    """Return the run that gives the keys which the command does not set, and their values.

    A branch that has begun needs its parent no more.
    """
    run, asked, own = RunFolder(Path(str(config.trainer.output_dir))), config.trainer.start_from, config.settings()
    left_out, is_new_branch = {*OF_ONE_COMMAND}, False
    if asked and run.checkpoints.steps():
        _check_same_branch(run, asked)
    elif asked and not resume:
        run, left_out = checkpoint_ref.start_of(asked).run, {*OF_ONE_COMMAND, *NOT_IN_A_BRANCH}
        is_new_branch = True
    given, names = set(config.given), run.settings([f"{group}.name" for group in groups()])
    for group in given & groups().keys():
        if own[key := f"{group}.name"] != names.get(key):
            given |= {key, *(method_settings(own[key]) if group == "algorithm" else ())}
    left_out |= given | (LENGTH if given & LENGTH else set())
    saved = with_recorded_files(saved_settings(run, [key for key in KEYS if key not in left_out]), run)
    if is_new_branch:
        saved |= _about_the_data(run, config, left_out)
    return run, {key: value | own[key] if isinstance(KEYS[key][0], dict) else value for key, value in saved.items()}


def _about_the_data(parent: RunFolder, config: Config, left_out: set[str]) -> dict[str, Any]:
    """What the parent derived from its records, such as their classes, a branch derives from its own."""
    kept = kept_by(parent)
    settings = {key: kept[key][0] for key in kept.keys() & {"data.fields"} - left_out}
    if "data.legacy_reading" in kept.keys() - left_out:
        files = parent.settings(["data.train_files"]).get("data.train_files")
        same_files = "data.train_files" not in config.given or _names(files) == _names(config.data.train_files)
        settings["data.legacy_reading"] = same_files
    return settings


def _names(entries: list[Any] | None) -> list[str]:
    return [Path(path_of(entry)).name for entry in entries or ()]


def _check_same_branch(run: RunFolder, asked: str) -> None:
    (folder, which), parent = checkpoint_ref.split(asked), run.marker().get("parent")
    if (
        not parent
        or folder.name != Path(parent["run"]).name
        or not _shares_history(run, RunFolder(folder), parent["step"])
        or (str(which).isdecimal() and int(str(which)) != parent["step"])
    ):
        raise InputError(
            f"trainer.output_dir={run.path} holds a run that did not start from {asked}. A branch is a new run: "
            "choose another folder for it."
        )


def _shares_history(branch: RunFolder, parent: RunFolder, step: int) -> bool:
    """A branch's log begins with its parent's, whose times no other run has. A parent that is gone passes."""
    times = [{row["step"]: row.get("time/step_s") for row in run.history()} for run in (branch, parent)]
    return all(times[0][number] == times[1][number] for number in times[0].keys() & times[1].keys() if number <= step)
