"""The settings that a training job takes from a stored run.

| The job | Takes from | Takes |
|---|---|---|
| the same command again | its own folder | the pinned defaults |
| `--resume`, or a branch that has begun | its own folder | those, and every key that the command does not set |
| a new branch | its parent's folder | every key that the command does not set, but not what the parent's data decided |

A run folder may be someone else's, so any code that it adds to the settings must be trusted.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from orarl import redaction
from orarl.config.composition import remember_secret_variables
from orarl.config.groups import GROUPS, groups, method_settings
from orarl.config.normalisation import normalise
from orarl.config.schema import KEYS, MAPPING_KEYS, Config
from orarl.data.entries import path_of
from orarl.errors import InputError
from orarl.trainer.run import checkpoint_ref, trust
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.migrations.settings import pinned_defaults
from orarl.trainer.run.provenance import with_recorded_files

NEVER_INHERITED = {"trainer.output_dir", "trainer.dry_run"}
NOT_FROM_A_PARENT = {"trainer.start_from", "trainer.export"}
LENGTH_KEYS = {"trainer.steps", "trainer.epochs", "trainer.minutes"}  # setting one replaces all


def inherit(asked: Config, resume: bool) -> Config:
    """Return the config that the user asked for, with what its own run or its parent adds to it."""
    run = RunFolder(Path(str(asked.trainer.output_dir)))
    start_from = asked.trainer.start_from
    has_begun = bool(run.checkpoints.steps())
    if start_from and has_begun:
        _check_same_parent(run, start_from)

    parent = None
    if start_from and not has_begun and not resume:
        parent = checkpoint_ref.start_of(start_from).run
        config = _with_stored(asked, _parent_settings(parent, asked))
    elif start_from or resume:
        config = _with_stored(asked, _unset_settings(run, asked))
    else:
        config = asked
    if has_begun or run.began_earlier():
        config = config.with_settings(_pinned_values(run, config.settings()))

    trust.check_stored_code(asked, config, parent or run)
    if parent:
        config = _without_old_derived_fields(parent, asked, config)  # it reads records, which may run trusted code
    return config


def saved_settings(run: RunFolder, keys: Collection[str]) -> dict[str, Any]:
    """Return the values of these keys that the run trained with. Secrets are read from the environment again."""
    if not run.config_file.is_file():
        raise InputError(f"{run.path} has no config.yaml. Name the folder of a run that has started.")
    saved = run.settings(keys, resolve=True)
    remember_secret_variables(run.settings(keys))

    method = run.settings(["algorithm.name"]).get("algorithm.name")
    if method in groups()["algorithm"]:  # a key that the run's release lacked has the method's value
        of_method = {key: value for key, value in method_settings(method).items() if key in keys}
        saved = of_method | saved
    of_release = {key: pin.used for key, pin in pinned_defaults(run).items() if key in keys and key not in saved}
    return of_release | saved | _pinned_values(run, saved)


def _pinned_values(run: RunFolder, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the run's pinned value for each of these settings that asks for what its first command did."""
    pinned = pinned_defaults(run)
    return {key: pin.used for key, pin in pinned.items() if key in settings and settings[key] == pin.asked}


def _with_stored(asked: Config, stored: dict[str, Any]) -> Config:
    """Return the config with the stored settings. In a mapping of arguments, those that the user set stay."""
    settings = asked.settings()
    for key, value in stored.items():
        if key in MAPPING_KEYS:
            settings[key] = value | settings[key]
        else:
            settings[key] = value
    redaction.register_setting([settings[key] for key in stored if isinstance(settings[key], dict)])
    return asked.with_settings(normalise(settings))


def _unset_settings(run: RunFolder, asked: Config) -> dict[str, Any]:
    """Return the run's value for each key that the command leaves unset."""
    left_out = NEVER_INHERITED | _keys_set_by(asked, run)
    saved = saved_settings(run, [key for key in KEYS if key not in left_out])
    return with_recorded_files(saved, run)


def _keys_set_by(asked: Config, run: RunFolder) -> set[str]:
    """Return the keys that the command sets. If it chooses another method than the run's, that has all its keys."""
    keys = set(asked.given)
    settings = asked.settings()
    stored_choices = run.settings([f"{group}.name" for group in GROUPS])
    for group in GROUPS:
        name_key = f"{group}.name"
        if group in asked.given and settings[name_key] != stored_choices.get(name_key):
            keys.add(name_key)
            if group == "algorithm":
                keys.update(method_settings(settings[name_key]))
    if keys & LENGTH_KEYS:
        keys |= LENGTH_KEYS
    return keys


def _parent_settings(parent: RunFolder, asked: Config) -> dict[str, Any]:
    """Return what a new branch takes from its parent."""
    settings = {key: value for key, value in _unset_settings(parent, asked).items() if key not in NOT_FROM_A_PARENT}
    pinned = pinned_defaults(parent)
    if "data.fields" in pinned and "data.fields" not in asked.given:
        # What the parent derived from its records, such as the classes, the branch derives from its own.
        settings["data.fields"] = pinned["data.fields"].asked
    if "data.legacy_reading" in pinned and "data.legacy_reading" not in asked.given:
        # The parent's files are read as they were, and other files by today's rules.
        settings["data.legacy_reading"] = _has_same_files(parent, asked)
    return settings


def _has_same_files(parent: RunFolder, asked: Config) -> bool:
    if "data.train_files" not in asked.given:
        return True
    parent_files = parent.settings(["data.train_files"]).get("data.train_files")
    return _file_names(parent_files) == _file_names(asked.data.train_files)


def _file_names(entries: list[Any] | None) -> list[str]:
    return [Path(path_of(entry)).name for entry in entries or ()]


def _without_old_derived_fields(parent: RunFolder, asked: Config, config: Config) -> Config:
    """Remove the fields that a parent of an earlier release derived, as it did not pin them."""
    inherited_fields = [name for name in config.data.fields if name not in asked.data.fields]
    if not inherited_fields or not parent.began_earlier():
        return config
    from orarl.trainer.run.migrations.derived_fields import without_derived_fields  # the readers are slow to import

    return without_derived_fields(parent, config, inherited_fields)


def _check_same_parent(run: RunFolder, start_from: str) -> None:
    """Check that the run in the folder is the branch that `trainer.start_from` describes. The parent may have moved."""
    folder, which = checkpoint_ref.split(start_from)
    parent = run.metadata.parent
    if parent is not None:
        is_same_name = folder.name == Path(parent.run).name
        is_same_step = which is None or not which.isdecimal() or int(which) == parent.step  # `last` and `best` move
        if is_same_name and is_same_step and _shares_history(run, RunFolder(folder), parent.step):
            return
    raise InputError(
        f"trainer.output_dir={run.path} holds a run that did not start from {start_from}. A branch is a new run: "
        "choose another folder for it."
    )


def _shares_history(branch: RunFolder, parent: RunFolder, last_step: int) -> bool:
    """Tell whether the branch's log begins with this parent's. No other run has the same step times.

    A parent that is gone has no log, and so passes.
    """
    parent_times = {row["step"]: row.get("time/step_s") for row in parent.history()}
    shared_rows = [row for row in branch.history() if row["step"] <= last_step and row["step"] in parent_times]
    return all(row.get("time/step_s") == parent_times[row["step"]] for row in shared_rows)
