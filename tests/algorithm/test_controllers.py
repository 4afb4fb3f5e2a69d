import math

import pytest

from orarl.algorithm.controllers import MaxEntController, adapt_to_kl
from orarl.algorithm.settings import MaxEntConfig, MetaConfig


def controller(**settings):
    return MaxEntController(MaxEntConfig(**{"target_entropy": 0.85, "tau_lr": 0.5} | settings))


def test_worked_example():
    subject = controller(beta=0.04, kl_target=0.08, kl_horizon=10, kl_ctl_step_size=0.2)
    subject.update(0.96, 0.12)
    assert (subject.entropy_ema, subject.tau, subject.beta) == pytest.approx((0.96, 0.9465, 0.0408), abs=1e-4)
    subject.update(0.90, None)
    assert (subject.entropy_ema, subject.tau, subject.beta) == pytest.approx((0.954, 0.8985, 0.0408), abs=1e-4)


def test_warm_up_and_missing_measurements_leave_no_trace():
    subject = controller(tau_warmup_steps=2)
    for entropy in (0.1, 0.1, None, math.nan):
        subject.update(entropy, math.inf)
    assert (subject.tau, subject.entropy_ema) == (1, None)
    subject.update(0.96, None)
    assert subject.entropy_ema == 0.96


def test_bounds_and_the_schedule_multiplier():
    for settings, entropy, tau in [({}, 1, 0.25), ({}, 0, 10), ({"tau_max": 0}, 0.8, math.exp(5))]:
        subject = controller(tau_lr=100, **settings)
        subject.update(entropy, None)
        assert subject.tau == pytest.approx(tau)
    subject = controller(follow_lr_schedule=True)
    subject.update(0.95, None, lr_scale=0.5)
    assert subject.tau == pytest.approx(math.exp(-0.025))
    assert adapt_to_kl(1.0, 0.0, target=1, horizon=0.5, step_size=1) == 1e-6


def test_annealing():
    subject = controller(target_entropy_start=1.0, target_entropy_horizon=3)
    targets = [subject.update(None, None)["maxent/target_entropy"] for _ in range(4)]
    assert targets == pytest.approx([0.95, 0.9, 0.85, 0.85])
    assert controller(target_entropy_final=0.5).target_entropy(1) == 0.5
    assert controller(target_entropy=None).update(0.5, None) == {}


def test_meta_replaces_both_rules_and_follows_the_annealed_target():
    meta = MetaConfig(enabled=True, lr=0.5, beta_lr=2, beta_grad_clip=0.1, update_interval=2)
    subject = controller(meta=meta, kl_target=0.3, target_entropy_start=0.45, target_entropy_horizon=4)
    subject.update(0.95, 0.9)
    assert (subject.tau, subject.beta) == (1, 0)
    metrics = subject.update(0.95, 0.9)
    assert (subject.tau, subject.beta, metrics["maxent/meta/beta_grad"]) == pytest.approx((0.85, 0.2, 0.6))
    metrics = [subject.update(0.85, 0.0) for _ in range(4)][-1]
    assert (subject.beta, metrics["maxent/meta/beta_bound_hit"], metrics["maxent/meta/tau_bound_hit"]) == (0, 1, 0)


def test_saved_values_beat_the_config_unless_asked_and_corrupt_ones_raise():
    subject = controller()
    subject.update(0.96, None)
    state = subject.state_dict()
    assert state["tau_log"] == math.log(subject.tau) and state["meta"]["version"] == 1
    for overwrite, tau in ((False, subject.tau), (True, 3)):
        restored = controller(tau=3, overwrite_from_config=overwrite)
        restored.load_state_dict(state)
        assert restored.tau == tau
    for corrupt in ({}, state | {"tau": -1}, state | {"beta": "x"}):
        with pytest.raises(ValueError, match="corrupt"):
            subject.load_state_dict(corrupt)
