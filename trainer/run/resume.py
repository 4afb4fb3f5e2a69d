"""Decide whether a command may start or go on in its run folder. Nothing is written before that is clear."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from orarl.errors import InputError
from orarl.trainer.run import migrations
from orarl.trainer.run.checkpoints import VALIDATION, with_new_draws
from orarl.trainer.run.fingerprint import (
    DATA,
    OBJECT,
    ORACLES,
    POOL,
    WEIGHTS,
    RunContents,
    RunFingerprint,
    as_text,
    changed_keys,
    differences,
)
from orarl.trainer.run.folder import RunFolder

ENDING = "trainer.steps", "trainer.epochs", "trainer.patience", "trainer.min_gain"


def state_to_resume(
    run: RunFolder,
    contents: RunContents,
    identity: RunFingerprint,
    *,
    kept: migrations.Kept,
    steps: int,
    given: Collection[str],
    same_objects: bool,
) -> dict[str, Any] | None:
    """Return the newest sound checkpoint's state, or None if the run starts at step 1.

    `kept` is as in `run.json`, and `given` are the keys that the command sets. With `same_objects`, the user vouches
    for the code that was passed as objects.
    """
    stored, settings = run.checkpoints.newest_sound(), {**contents.unchecked, **contents.settings}
    _check_export(run, settings["trainer.export"], stored["step"] if stored else 0)
    if stored is None:
        _check_nothing_is_lost(run, identity, settings["data.train_files"], kept)
        return None
    done = stored["step"]
    if done > steps:
        raise InputError(
            f"{run.path} has already taken {done} steps, and this command asks for {steps}. Ask for at least "
            f"as many; trainer.export=N exports an earlier checkpoint, of steps {run.checkpoints.steps()}."
        )
    ended_early = run.marker().get("steps") == done and all(settings[k] == v for k, v in run.settings(ENDING).items())
    validated = "val/score" in stored["metrics"] or VALIDATION not in identity.watched
    finished = (done == steps or ended_early) and validated
    state, changes = migrations.upgraded_state(run, stored, contents, identity, kept, finished)

    changed = changed_keys(state["identity"], identity.fixed)
    allowed = [key for key in changed if key.startswith(OBJECT) and same_objects]
    changes += [f"{key} could not be shown to be the same" for key in allowed]
    if DATA in changed and state["inputs"] == identity.inputs:
        allowed.append(DATA)
        changes.append("the same files give other tokens or labels")
    if refused := {key: identity.fixed[key] for key in changed if key not in allowed}:
        _refuse(run, state, refused, settings, given, steps)

    edits = differences(state["watched"], identity.watched)
    if edits and finished:
        raise InputError(
            f"{run.path} holds a finished run, and since then {' and '.join(edits)}. Its scores no longer apply. "
            "To train anew, choose another trainer.output_dir; to go on, raise trainer.steps; to score its model, use "
            "orarl.evaluate."
        )
    edited = changed_keys(state["watched"], identity.watched)
    new_pool = DATA in allowed or POOL in edited
    run.record_changes(done, [*changes, *edits, *(["the order of draws starts anew"] if new_pool else [])])
    if state is not stored:
        migrations.rewrite_states(run, stored, state)
    return with_new_draws(state, method=new_pool) if new_pool or ORACLES in edited else state


def _refuse(
    run: RunFolder,
    state: Mapping[str, Any],
    changed: Mapping[str, str],
    settings: Mapping[str, Any],
    given: Collection[str],
    steps: int,
) -> None:
    """Name the changes, and the settings with which a branch would go on with them."""
    changes = differences(state["identity"], changed)
    if all(key.startswith(OBJECT) for key in changed):
        raise InputError(
            f"{run.path} holds a different run: {'; '.join(changes)}. An object counts as changed unless its whole "
            "pickle is equal. To go on there all the same, pass resume=True; to train anew, choose another output_dir."
        )
    # A branch would take a key that the command no longer sets from this run, so it is spelled out.
    unset = [
        key
        for key in changed
        if " " not in key and not {key, key.partition(".")[0]} & {*given} and not isinstance(settings[key], dict)
    ]
    branch = [f"{key}={json.dumps(settings[key], separators=(',', ':'))}" for key in unset]
    if state["step"] == steps:
        branch.append(f"trainer.steps={2 * steps}")
        if "trainer.epochs" in given:
            branch.append("trainer.epochs=null")
    run.refuse_changes(changes, None if changed.keys() & {*WEIGHTS} else branch)


def _check_nothing_is_lost(
    run: RunFolder, identity: RunFingerprint, files: list[str] | None, chosen: Mapping[str, Any]
) -> None:
    if exports := [name for name in ("model", "adapter") if (run.path / name).exists()]:
        raise InputError(
            f"{run.path} holds a run's {exports[0]}/ but no checkpoint, so a run there would start over and replace "
            f"it. Choose another trainer.output_dir. To go on from its weights, also set "
            f"model.path={run.path / 'model'}."
        )
    if any(row["step"] for row in run.history()) and (run.path / "config.yaml").exists():
        before = as_text(run.settings(identity.fixed.keys() - chosen.keys()))  # what we chose, we may choose anew
        other_files = run.settings(["data.train_files"]) != {"data.train_files": files}
        run.refuse_changes(differences(before, identity.fixed) + ["data.train_files changed"] * other_files)


def _check_export(run: RunFolder, which: str, done: int) -> None:
    if which.isdigit() and int(which) <= done:
        run.checkpoints.choose(which)
