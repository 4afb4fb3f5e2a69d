"""Decide whether a command may start or go on in its run folder. Nothing is written before that is clear."""

from typing import Any

from orarl.config.kept import saved_settings
from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.trainer.checkpoints import VALIDATION
from orarl.trainer.dataset import TrainingSet
from orarl.trainer.identity import POOL, Identity, differences, fixed_settings
from orarl.trainer.migrations import upgrade_run
from orarl.trainer.run_folder import RunFolder
from orarl.trainer.stage import Context


def state_to_resume(
    run: RunFolder, context: Context, identity: Identity, training: TrainingSet
) -> dict[str, Any] | None:
    """The newest sound checkpoint's state, or None if the run starts at step 1."""
    state, config, steps = run.checkpoints.newest_sound(), context.config, context.steps
    _check_export(run, config.trainer.export, state["step"] if state else 0)
    if state is None:
        _check_nothing_is_lost(run, config, identity)
        return None
    if state["step"] > steps:
        raise InputError(
            f"{run.path} has already taken {state['step']} steps, and this command asks for {steps}. Ask for at least "
            f"as many; trainer.export=N exports an earlier checkpoint, of steps {run.checkpoints.steps()}."
        )
    if run.marker()["format"] == 1:
        state = upgrade_run(run, state, config, identity, training, context.files.codec)
    run.refuse_changes(differences(state["identity"], identity.fixed))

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


def _check_nothing_is_lost(run: RunFolder, config: Config, identity: Identity) -> None:
    if exports := [name for name in ("model", "adapter") if (run.path / name).exists()]:
        raise InputError(
            f"{run.path} holds a run's {exports[0]}/ but no checkpoint, so a run there would start over and replace "
            f"it. Choose another trainer.output_dir. To go on from its weights, also set "
            f"model.path={run.path / 'model'}."
        )
    if any(row["step"] for row in run.history()) and (run.path / "config.yaml").exists():
        saved, chosen = saved_settings(run.path), run.marker()["kept"]  # what we chose then, we may choose anew
        before = fixed_settings({key: value for key, value in saved.items() if key not in chosen})
        other_files = saved.get("data.train_files") != config.data.train_files
        run.refuse_changes(differences(before, identity.fixed) + ["data.train_files changed"] * other_files)


def _check_export(run: RunFolder, which: str, done: int) -> None:
    if which.isdigit() and int(which) <= done:
        run.checkpoints.choose(which)
