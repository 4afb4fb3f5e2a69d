"""A phase ends when its score has levelled off, and noise does not pass for a rise."""

import math

import numpy as np
import pytest

from orarl.trainer.levelling import has_rl_levelled_off, has_sft_levelled_off


def validations(scores, first_step=0):
    """A gain is more than 0.01."""
    return [
        {"step": first_step + 10 * position, "val/score": score, "val/score_margin": 0.04}
        for position, score in enumerate(scores)
    ]


@pytest.mark.parametrize(
    ("scores", "is_level"),
    [
        ([0, 0.5, 0.5], False),
        ([0, 0.5, 0.5, 0.505], True),
        ([0, 0.5, 0.52, 0.49], True),  # one lucky score
        ([0, 0.5, 0.49, 0.52], False),  # the next will tell
        ([0, 0.5, 0.56, 0.5], False),
        ([0, 0.5, 0.507, 0.514, 0.521], False),  # small gains add up
        ([0.5, 0.5, 0.505, 0.5], False),  # it has not beaten its start
        ([0, 0.3, 0.3, 0.3], False),  # nor a constant response
        ([0, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4, 0.5, 0.5, 0.5], False),  # less than a third of the steps are level
    ],
)
def test_sft(scores, is_level):
    assert has_sft_levelled_off(validations(scores), constant_score=0.3) == is_level


@pytest.mark.parametrize(
    ("scores", "is_level"),
    [([0.5, 0.5, 0.5], False), ([0.5, 0.4, 0.5, 0.505], True), ([0.5, 0.4, 0.52, 0.5], False)],
)
def test_rl(scores, is_level):
    assert has_rl_levelled_off(validations(scores, first_step=100), steps_before=100) == is_level


def test_under_noise_sft_ends_soon_on_a_flat_curve_and_goes_on_while_it_rises():
    generator = np.random.default_rng(0)

    def share_ended(curve):
        ended = []
        for noise in generator.normal(0, 0.01, size=(200, len(curve))):
            rows = validations([0, *(curve + noise)])
            ended.append(any(has_sft_levelled_off(rows[:count], -math.inf) for count in range(6, len(rows) + 1)))
        return np.mean(ended)

    assert share_ended(np.full(8, 0.5)) > 0.95
    assert share_ended(0.3 + 0.15 * np.log(np.arange(1, 9))) < 0.05
