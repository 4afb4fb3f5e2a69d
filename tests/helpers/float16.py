"""What must hold of float16 on any device."""

import math

import pytest

from orarl.workers.actor import Actor
from orarl.workers.weights.loss_scale import FIRST_SCALE
from tests.helpers.runs import assert_same_weights, series

SFT = ("algorithm=sft", "actor.lr=1e-3", "data.val_files=null", "data.val_share=0")


def assert_float16_follows_float32(train, *settings):
    half = train(*SFT, *settings, "model.dtype=float16")
    full = train(*SFT, *settings)
    assert series(half, "actor/loss") == pytest.approx(series(full, "actor/loss"), rel=5e-3)
    assert series(half, "actor/grad_norm") == pytest.approx(series(full, "actor/grad_norm"), rel=1e-2)
    assert series(half, "actor/loss_scale") == [FIRST_SCALE] * 3


def assert_an_overflow_is_skipped(train, monkeypatch, *settings):
    """The second step's loss is so large that its gradient overflows. A resumed run keeps the lower scale."""
    settings = (*SFT, *settings, "model.dtype=float16")
    one_step = train(*settings, "trainer.steps=1")
    real_loss = Actor._loss

    def huge_in_step_2(actor, data, *others):
        loss, metrics = real_loss(actor, data, *others)
        return loss * (1e4 if data.meta_info["global_step"] == 2 else 1), metrics

    monkeypatch.setattr(Actor, "_loss", huge_in_step_2)
    run = train(*settings, "trainer.steps=2", folder="overflow")
    assert series(run, "actor/skipped_updates") == [0, 1]
    assert_same_weights(run, one_step)
    run = train(*settings, folder="overflow")
    assert series(run, "actor/loss_scale") == [FIRST_SCALE, FIRST_SCALE / 2, FIRST_SCALE / 2]
    assert math.isfinite(series(run, "actor/grad_norm")[-1])
