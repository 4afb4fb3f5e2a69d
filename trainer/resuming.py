"""Decide whether a command may start or go on in its run folder. Nothing is written before that is clear."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from orarl.data.entries import path_of
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.checkpoints import VALIDATION
from orarl.trainer.dataset import TrainingSet
from orarl.trainer.identity import POOL, WEIGHTS, Identity, as_text, changed_keys, differences
from orarl.trainer.migrations import upgrade_run
from orarl.trainer.run_folder import RunFolder


def state_to_resume(
    run: RunFolder,
    identity: Identity,
    training: TrainingSet,
    model: ModelFiles,
    settings: Mapping[str, Any],
    kept: dict[str, list[Any]],
    steps: int,
    given: Collection[str],
) -> dict[str, Any] | None:
    """The newest sound checkpoint's state, or None if the run starts at step 1.

    `kept` is as in `run.json`, and `given` are the keys that the command sets.
    """
    state, files = run.checkpoints.newest_sound(), settings["data.train_files"]
    _check_export(run, settings["trainer.export"], state["step"] if state else 0)
    if state is None:
        _check_nothing_is_lost(run, identity, files, kept)
        return None
    if state["step"] > steps:
        raise InputError(
            f"{run.path} has already taken {state['step']} steps, and this command asks for {steps}. Ask for at least "
            f"as many; trainer.export=N exports an earlier checkpoint, of steps {run.checkpoints.steps()}."
        )
    if run.marker()["format"] == 1:
        state = upgrade_run(run, state, identity, training, model, list(map(path_of, files or ())), kept)
    changed = changed_keys(state["identity"], identity.fixed)
    # A branch would take a key that the command no longer sets from this run, so it is spelled out.
    unset = [
        key
        for key in changed
        if " " not in key and not {key, key.partition(".")[0]} & {*given} and not isinstance(settings[key], dict)
    ]
    branch = [f"{key}={json.dumps(settings[key], separators=(',', ':'))}" for key in unset]
    branch += [f"trainer.steps={2 * steps}", "trainer.epochs=null"][: 1 + ("trainer.epochs" in given)] * (
        state["step"] == steps
    )
    run.refuse_changes(differences(state["identity"], identity.fixed), None if {*changed} & {*WEIGHTS} else branch)

    changes = differences(state["watched"], identity.watched)
    validated = "val/score" in state["metrics"] or VALIDATION not in identity.watched
    if changes and state["step"] == steps and validated and (run.path / "model").exists():
        raise InputError(
            f"{run.path} holds a finished run, and since then {' and '.join(changes)}. Its scores no longer apply. "
            "To train anew, choose another trainer.output_dir; to go on, raise trainer.steps; to score its model, use "
            "orarl.evaluate."
        )
    if state["watched"][POOL] != identity.watched[POOL]:
        state["draws"], state["sampled_ahead"] = None, {}
        changes.append("the order of draws starts anew")
    run.record_changes(state["step"], changes)
    return state


def _check_nothing_is_lost(
    run: RunFolder, identity: Identity, files: list[str] | None, chosen: Mapping[str, Any]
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
