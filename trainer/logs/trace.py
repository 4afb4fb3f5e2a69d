"""The trace of a step: what each of its stages returned, in the order in which they ran."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from verl import DataProto


class StageOutput(NamedTuple):
    """The batch that one stage returned.

    A stage may run the stages before it again, as dynamic sampling does. Those reruns are rounds 1, 2 and so on,
    and the stage's own entry follows them, with round 0:

        rollout 0, reward 0, rollout 1, reward 1, refill 0, advantage 0, selection 0, update 0
    """

    name: str
    data: DataProto
    selects_rows: bool = False  # whether the stage declares that it selects rows by their advantage
    round: int = 0  # which of the step's draws of prompts this batch belongs to
