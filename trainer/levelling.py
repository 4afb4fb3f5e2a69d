"""Tell from a phase's validations whether its score has levelled off.

The last ones are compared with the last gain before them. They are those of the last third of the phase's steps, and at
least as many as its patience. Each function takes the logged metrics of the validated steps, in order.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

Validation = dict[str, Any]

SFT_PATIENCE = 2
RL_PATIENCE = 3
LEVEL_SHARE = 1 / 3
GAIN_IN_MARGINS = 0.25  # a gain is more than this much of the score's 95% margin, which is half a standard error


def has_sft_levelled_off(validations: Sequence[Validation], constant_score: float) -> bool:
    """Go by the mean of the last scores and by the very last, so that a lucky one among them takes no time from RL."""
    earlier, recent = _split(validations, steps_before=0, patience=SFT_PATIENCE)
    if not earlier:
        return False
    best = _last_gain(earlier)
    if best["step"] == 0 or best["val/score"] <= constant_score:
        return False  # until a model beats its start and a constant response, it has yet to learn
    mean = recent[-1] | {"val/score": fmean(row["val/score"] for row in recent)}
    return not _is_gain(mean, best) and not _is_gain(recent[-1], best)


def has_rl_levelled_off(validations: Sequence[Validation], steps_before: int) -> bool:
    """Let any of the last scores count as a gain. RL often dips before it rises, and its end is the run's."""
    earlier, recent = _split(validations, steps_before, RL_PATIENCE)
    if not earlier:
        return False
    best = _last_gain(earlier)
    return not any(_is_gain(row, best) for row in recent)


def _split(
    validations: Sequence[Validation], steps_before: int, patience: int
) -> tuple[Sequence[Validation], Sequence[Validation]]:
    """Return the earlier validations, and the last ones."""
    step = max((row["step"] for row in validations), default=steps_before)
    in_last_third = sum(step - row["step"] < LEVEL_SHARE * (step - steps_before) for row in validations)
    count = max(patience, in_last_third)
    return validations[:-count], validations[-count:]


def _last_gain(validations: Sequence[Validation]) -> Validation:
    """Return the last validation that was a gain over the one that had been the last gain before it."""
    best = validations[0]
    for row in validations[1:]:
        if _is_gain(row, best):
            best = row
    return best


def _is_gain(row: Validation, best: Validation) -> bool:
    return row["val/score"] > best["val/score"] + GAIN_IN_MARGINS * row.get("val/score_margin", 0)
