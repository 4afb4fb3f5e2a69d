"""What a checkpoint holds beside the tensors. Each part gives its own."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from orarl.errors import InputError, brief
from orarl.trainer.phase import Phase
from orarl.trainer.run.checkpoints import CONTROLLERS, Checkpoints

TYPE = "__type__"  # the key that marks a value which JSON has no form for


class State(NamedTuple):
    """The contents of a checkpoint's `state.json` and `controller_state.json`."""

    parts: dict[str, Any]
    controllers: dict[str, Any]


def capture(phases: Sequence[Phase]) -> State:
    *earlier, step = phases
    controllers = next((stage.state_dict() for stage in step.stages if stage.is_controller), {})
    return State(_of_step(step) | {"earlier_phases": list(map(_of_step, earlier))}, controllers)


def _of_step(step: Phase) -> dict[str, Any]:
    stages = {stage.name: _encode(stage.state_dict(), stage.name) for stage in step.stages if not stage.is_controller}
    return {**step.loader.state_dict(), "sampled_ahead": step.async_rollout.state_dict(), "stages": stages}


def restore(phases: Sequence[Phase], saved: dict[str, Any], checkpoints: Checkpoints) -> None:
    for step, own in (*zip(phases[:-1], saved.get("earlier_phases", ()), strict=False), (phases[-1], saved)):
        if own["draws"] is None:  # the records that are drawn from have changed
            step.loader.continue_from(own.get("times_drawn", {}))
        else:
            step.loader.load_state_dict(own)
            step.async_rollout.load_state_dict(own["sampled_ahead"])
        for stage in step.stages:
            if stage.name in own["stages"]:
                stage.load_state_dict(_decode(own["stages"][stage.name]))
    try:
        for stage in (stage for stage in phases[-1].stages if stage.is_controller):
            if (controllers := checkpoints.controllers(saved["step"])) is not None:
                stage.load_state_dict(controllers)
    except (ValueError, TypeError) as error:
        path = checkpoints.path(saved["step"]) / CONTROLLERS
        raise InputError(f"{path} is corrupt ({error}). Delete it to take its values from the config.") from error


def _encode(value: Any, stage: str) -> Any:
    """Write a stage's state as strict JSON values, from which `_decode` makes an equal one."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {TYPE: "float", "value": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [_encode(item, stage) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) and key != TYPE for key in value):
        return {key: _encode(item, stage) for key, item in value.items()}
    if isinstance(value, dict):
        return {TYPE: "dict", "value": _encode([list(pair) for pair in value.items()], stage)}
    if isinstance(value, tuple | set):
        return {TYPE: "tuple" if isinstance(value, tuple) else "set", "value": _encode(list(value), stage)}
    if isinstance(value, np.ndarray | torch.Tensor):
        kind = "array" if isinstance(value, np.ndarray) else "tensor"
        return {TYPE: kind, "dtype": str(value.dtype), "value": _encode(value.tolist(), stage)}
    raise InputError(
        f"The state of the stage {stage} holds {brief(value)}, which a checkpoint cannot hold. Return numbers, text, "
        "arrays and tensors from state_dict, or lists, tuples, sets and dicts of them."
    )


def _decode(saved: Any) -> Any:
    if isinstance(saved, list):
        return list(map(_decode, saved))
    if not isinstance(saved, dict):
        return saved
    if TYPE not in saved:
        return {key: _decode(item) for key, item in saved.items()}
    value = _decode(saved["value"])
    if saved[TYPE] == "array":
        return np.array(value, saved["dtype"])
    if saved[TYPE] == "tensor":
        return torch.tensor(value, dtype=getattr(torch, saved["dtype"].removeprefix("torch.")))
    return {"float": float, "dict": dict, "tuple": tuple, "set": set}[saved[TYPE]](value)
