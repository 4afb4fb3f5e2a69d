"""Decide whether a command may start or go on in its run folder. Nothing is written before that is clear."""

import itertools
import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.trainer.run.changes import Change, ChangeKind, Part
from orarl.trainer.run.fingerprint import (
    OBJECT_PARTS,
    WEIGHT_KEYS,
    RunContents,
    as_text,
    changed_keys,
    differences,
    is_setting,
)
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.layout import ADAPTER_FOLDER, MODEL_FOLDER, CheckpointState, RunFingerprint
from orarl.trainer.run.migrations.fingerprints import rewrite_states, upgraded_state
from orarl.trainer.run.migrations.settings import pinned_defaults

STOPPING_KEYS = ("trainer.steps", "trainer.epochs", "trainer.minutes", "trainer.patience", "trainer.min_gain")
MAX_CHANGES_SHOWN = 6
UNQUOTED_VALUE = re.compile(r"[A-Za-z0-9_./:+-]+")  # what Hydra reads without quotes


def state_to_resume(
    run: RunFolder,
    contents: RunContents,
    fingerprint: RunFingerprint,
    *,
    steps: int,
    given: Collection[str],
    same_objects: bool,
) -> CheckpointState | None:
    """Return the newest sound checkpoint's state, or None if the run starts at step 1.

    `steps` is the length that the command asks for, and `given` are the keys that it sets. With `same_objects`, the
    user vouches for the code that was passed as objects. What has changed is recorded in the folder.
    """
    settings = contents.all_settings
    stored = run.checkpoints.newest_sound()
    _check_export(run, settings["trainer.export"], stored.step if stored else 0)
    if stored is None:
        _check_nothing_is_lost(run, fingerprint, settings)
        return None
    _check_length(run, stored.step, steps)
    finished = _is_finished(run, stored, fingerprint, settings, steps)
    state, changes = upgraded_state(run, stored, contents, fingerprint, finished)
    saved = state.fingerprint

    # What must match. Two kinds of difference are let through.
    mismatched = {}
    is_retokenized = False
    for key in changed_keys(saved.must_match, fingerprint.must_match):
        if key in OBJECT_PARTS.values() and same_objects:
            changes.append(Change.of(ChangeKind.OBJECT_UNVERIFIED, key))
        elif key == Part.TRAINING_TOKENS and saved.inputs == fingerprint.inputs:
            changes.append(Change.of(ChangeKind.RETOKENIZED))
            is_retokenized = True
        else:
            mismatched[key] = fingerprint.must_match[key]
    if mismatched:
        branch_overrides = _branch_overrides(mismatched, settings, given, state.step, steps)
        raise _another_run(run, differences(saved.must_match, mismatched), branch_overrides)

    # What may change, unless the run is finished.
    edits = differences(saved.may_change, fingerprint.may_change)
    if edits and finished:
        raise InputError(
            f"{run.path} holds a finished run, and since then {' and '.join(edit.text for edit in edits)}. Its scores "
            "no longer apply. To train anew, choose another trainer.output_dir; to go on, raise trainer.steps; to "
            "score its model, use orarl evaluate."
        )
    changes += edits
    edited_parts = {edit.subject for edit in edits}
    has_new_pool = is_retokenized or Part.POOL in edited_parts
    if has_new_pool:
        changes.append(Change.of(ChangeKind.DRAWS_RESTARTED))

    run.record_changes(state.step, changes)
    rewrite_states(run, stored, state)
    if has_new_pool:
        return state.with_new_draws()
    if Part.ORACLES in edited_parts:  # only supervised steps draw by that
        return state.with_new_draws(supervised_only=True)
    return state


def _check_export(run: RunFolder, which: str, steps_taken: int) -> None:
    """Check that a past step which `trainer.export` names still has its checkpoint."""
    if which.isdigit() and int(which) <= steps_taken:
        run.checkpoints.choose(which)


def _check_length(run: RunFolder, steps_taken: int, steps: int) -> None:
    """Check that the command has not shortened the run. A user's own loop may have gone past the plan by itself."""
    planned = run.metadata.steps
    went_past_plan = planned is not None and planned < steps_taken
    if steps < steps_taken and not went_past_plan:
        raise InputError(
            f"{run.path} has already taken {steps_taken} steps, and this command asks for {steps}. Ask for at least "
            f"as many; trainer.export=N exports an earlier checkpoint, of steps {run.checkpoints.steps()}."
        )


def _is_finished(
    run: RunFolder, state: CheckpointState, fingerprint: RunFingerprint, settings: Mapping[str, Any], steps: int
) -> bool:
    """Tell whether the command has neither a step nor a validation left to do."""
    has_same_stopping_rule = all(settings[key] == value for key, value in run.settings(STOPPING_KEYS).items())
    ended_early = run.metadata.steps == state.step and has_same_stopping_rule
    needs_validation = Part.VALIDATION in fingerprint.may_change and "val/score" not in state.metrics
    return (state.step >= steps or ended_early) and not needs_validation


def _check_nothing_is_lost(run: RunFolder, fingerprint: RunFingerprint, settings: Mapping[str, Any]) -> None:
    """Check that starting at step 1 in a folder without checkpoints replaces no export and no other run's log."""
    for name in (MODEL_FOLDER, ADAPTER_FOLDER):
        if (run.path / name).exists():
            raise InputError(
                f"{run.path} holds a run's {name}/ but no checkpoint, so a run there would start over and replace "
                f"it. Choose another trainer.output_dir. To go on from its weights, also set "
                f"model.path={run.path / MODEL_FOLDER}."
            )
    has_trained = any(row["step"] > 0 for row in run.history())
    if not has_trained or not run.config_file.exists():
        return
    keys = fingerprint.must_match.keys() - pinned_defaults(run).keys()  # a default may be chosen anew
    saved = as_text(run.settings([key for key in keys if is_setting(key)]))
    changes = differences(saved, fingerprint.must_match)
    if run.settings(["data.train_files"]) != {"data.train_files": settings["data.train_files"]}:
        changes.append(Change.of(ChangeKind.PART_CHANGED, "data.train_files"))
    if changes:
        raise _another_run(run, changes, branch_overrides=None)


def _branch_overrides(
    mismatched: Collection[str], settings: Mapping[str, Any], given: Collection[str], steps_taken: int, steps: int
) -> list[str] | None:
    """Return what else the refused command needs to be a branch of the run, or None if it cannot be one."""
    if any(key in WEIGHT_KEYS for key in mismatched):
        return None
    overrides = []
    for key in filter(is_setting, mismatched):
        # A branch would inherit a key that the command no longer sets, so its default is spelled out.
        is_given = key in given or key.partition(".")[0] in given
        if not is_given and not isinstance(settings[key], dict):
            overrides.append(f"{key}={json.dumps(settings[key], separators=(',', ':'))}")
    if steps_taken >= steps:
        overrides.append(f"trainer.steps={2 * steps_taken}")
        overrides += [f"{key}=null" for key in ("trainer.epochs", "trainer.minutes") if key in given]
    return overrides


def _another_run(run: RunFolder, changes: Sequence[Change], branch_overrides: Sequence[str] | None) -> InputError:
    """Return the refusal that names the changes, and the way to go on with them."""
    listed = "; ".join(change.text for change in changes[:MAX_CHANGES_SHOWN])
    message = f"{run.path} holds a different run: {listed}."
    if all(change.subject in OBJECT_PARTS.values() for change in changes):
        return InputError(
            f"{message} An object counts as changed unless its whole pickle is equal. To go on there all the same, "
            "pass resume=True; to train anew, choose another output_dir."
        )

    message += " Undo that to resume it, or choose another trainer.output_dir."
    if branch_overrides is not None:
        last_step = run.checkpoints.steps()[-1]
        overrides = [
            _override("trainer.start_from", f"{run.path}:{last_step}"),
            _override("trainer.output_dir", str(_unused_branch_folder(run))),
            *branch_overrides,
        ]
        message += f" To go on from step {last_step} with that change, add to this command: {shlex.join(overrides)}"
    elif (run.path / MODEL_FOLDER).exists():
        message += f" To go on from its weights, also set model.path={run.path / MODEL_FOLDER}."
    return InputError(message)


def _unused_branch_folder(run: RunFolder) -> Path:
    candidates = (Path(f"{run.path}-branch{count}") for count in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _override(key: str, text: str) -> str:
    value = text if UNQUOTED_VALUE.fullmatch(text) else json.dumps(text, ensure_ascii=False)
    return f"{key}={value}"
