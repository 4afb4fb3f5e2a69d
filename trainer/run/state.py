"""Capture the controller's side of a run for a checkpoint, and restore it. The tensors are the workers' side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from orarl.errors import InputError
from orarl.trainer.run.checkpoints import CONTROLLERS, Checkpoints
from orarl.trainer.run.layout import CheckpointState, PhaseState
from orarl.trainer.run.stage_state import decode_stage_state, encode_stage_state

if TYPE_CHECKING:
    from orarl.trainer.phase import Phase


def capture_phases(phases: Sequence[Phase]) -> list[PhaseState]:
    """Return where each phase stands. The result may share values with the phases, which the next step changes."""
    return [_capture_phase(phase) for phase in phases]


def capture_controllers(phases: Sequence[Phase]) -> dict[str, Any]:
    """Return the contents of `controller_state.json`: the state of the method's controller stage, if it has one."""
    for stage in phases[-1].stages:
        if stage.is_controller:
            return stage.state_dict()
    return {}


def restore(phases: Sequence[Phase], state: CheckpointState, checkpoints: Checkpoints) -> None:
    """Put each phase and the controllers back to where a checkpoint has them."""
    # A branch may have supervised steps where its parent had none, or the other way round.
    for phase, phase_state in zip(phases[:-1], state.phases[:-1], strict=False):
        _restore_phase(phase, phase_state)
    _restore_phase(phases[-1], state.phases[-1])
    _restore_controllers(phases[-1], state.step, checkpoints)


def _capture_phase(phase: Phase) -> PhaseState:
    loader_state = phase.loader.state_dict()
    stages = [stage for stage in phase.stages if not stage.is_controller]
    return PhaseState(
        draws=loader_state["draws"],
        times_drawn=loader_state["times_drawn"],
        sampled_ahead=phase.async_rollout.state_dict(),
        stages={stage.name: encode_stage_state(stage.state_dict(), stage.name) for stage in stages},
    )


def _restore_phase(phase: Phase, state: PhaseState) -> None:
    if state.draws is None:
        phase.loader.continue_from(state.times_drawn)
    else:
        phase.loader.load_state_dict({"draws": state.draws, "times_drawn": state.times_drawn})
        phase.async_rollout.load_state_dict(state.sampled_ahead)
    for stage in phase.stages:
        if stage.name in state.stages:
            stage.load_state_dict(decode_stage_state(state.stages[stage.name]))


def _restore_controllers(phase: Phase, step: int, checkpoints: Checkpoints) -> None:
    """A user may delete the controllers' file, and they then start from the config's values."""
    for stage in phase.stages:
        if not stage.is_controller:
            continue
        try:
            controllers = checkpoints.controllers(step)
            if controllers is not None:
                stage.load_state_dict(controllers)
        except (ValueError, TypeError) as error:
            path = checkpoints.path(step) / CONTROLLERS
            raise InputError(f"{path} is corrupt ({error}). Delete it to take its values from the config.") from error
