"""float16 with loss scaling, on a CPU. tests/gpu has the same on a card."""

import torch

from orarl.workers.weights import loss_scale
from tests.helpers.float16 import assert_an_overflow_is_skipped, assert_float16_follows_float32


def test_float16_follows_float32(train):
    assert_float16_follows_float32(train)


def test_an_overflow_skips_the_update_and_lowers_the_scale(train, monkeypatch):
    assert_an_overflow_is_skipped(train, monkeypatch)


def test_the_scale_grows_again_up_to_its_limit():
    scale = loss_scale.LossScale(torch.float16)
    for _ in range(loss_scale.GROWTH_INTERVAL):
        scale.update(overflowed=False)
    assert scale.value == 2 * loss_scale.FIRST_SCALE
    for _ in range(10 * loss_scale.GROWTH_INTERVAL):
        scale.update(overflowed=False)
    assert scale.value == loss_scale.MAX_SCALE
