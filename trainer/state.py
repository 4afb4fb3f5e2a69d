"""What a checkpoint holds beside the tensors. Each part gives its own."""

from typing import Any, NamedTuple

from orarl import atomic
from orarl.errors import InputError
from orarl.trainer.checkpoints import CONTROLLERS, Checkpoints
from orarl.trainer.phases import Phases
from orarl.trainer.step import Step


class State(NamedTuple):
    """The contents of a checkpoint's `state.json` and `controller_state.json`."""

    parts: dict[str, Any]
    controllers: dict[str, Any]


def capture(phases: Phases) -> State:
    *earlier, step = phases.steps
    controllers = next((stage.state_dict() for stage in step.stages if stage.is_controller), {})
    return State(_of_step(step) | {"earlier_phases": list(map(_of_step, earlier))}, controllers)


def _of_step(step: Step) -> dict[str, Any]:
    stages = {stage.name: stage.state_dict() for stage in step.stages if not stage.is_controller}
    return {**step.context.source.state_dict(), "stages": atomic.plain(stages)}


def restore(phases: Phases, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
    for step, own in (*zip(phases.steps[:-1], saved.get("earlier_phases", ()), strict=False), (phases.method, saved)):
        if saved["draws"] is not None:  # else the records that are drawn from have changed
            step.context.source.load_state_dict(own)
        for stage in step.stages:
            if stage.name in own["stages"]:
                stage.load_state_dict(own["stages"][stage.name])
    try:
        for stage in (stage for stage in phases.method.stages if stage.is_controller):
            if (controllers := checkpoints.controllers(saved["step"])) is not None:
                stage.load_state_dict(controllers)
    except (ValueError, TypeError) as error:
        path = checkpoints.path(saved["step"]) / CONTROLLERS
        raise InputError(f"{path} is corrupt ({error}). Delete it to take its values from the config.") from error
