"""What a checkpoint holds beside the tensors. Each part gives its own."""

from typing import Any, NamedTuple

from orarl import atomic
from orarl.errors import InputError
from orarl.trainer.checkpoints import CONTROLLERS, Checkpoints
from orarl.trainer.step import Step


class State(NamedTuple):
    """The contents of a checkpoint's `state.json` and `controller_state.json`."""

    parts: dict[str, Any]
    controllers: dict[str, Any]


def capture(step: Step) -> State:
    stages = {stage.name: stage.state_dict() for stage in step.stages if not stage.is_controller}
    controllers = next((stage.state_dict() for stage in step.stages if stage.is_controller), {})
    return State({**step.context.source.state_dict(), "stages": atomic.plain(stages)}, controllers)


def restore(step: Step, saved: dict[str, Any], checkpoints: Checkpoints) -> None:
    step.context.source.load_state_dict(saved)
    for stage in step.stages:
        if stage.name in saved["stages"]:
            stage.load_state_dict(saved["stages"][stage.name])
    try:
        for stage in (stage for stage in step.stages if stage.is_controller):
            if (controllers := checkpoints.controllers(saved["step"])) is not None:
                stage.load_state_dict(controllers)
    except (ValueError, TypeError) as error:
        path = checkpoints.path(saved["step"]) / CONTROLLERS
        raise InputError(f"{path} is corrupt ({error}). Delete it to take its values from the config.") from error
