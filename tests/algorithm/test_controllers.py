"""The controllers of MaxEnt's tau and beta."""

import math

import pytest

from orarl.algorithm.controllers import MaxEntController, adapt_to_kl
from orarl.algorithm.settings import MaxEntConfig, MetaConfig


def make_controller(**changes):
    settings = {"target_entropy": 0.85, "tau_lr": 0.5} | changes
    return MaxEntController(MaxEntConfig(**settings))


def make_meta_controller():
    meta = MetaConfig(enabled=True, lr=0.5, beta_lr=2, beta_grad_clip=0.1, update_interval=2)
    return make_controller(meta=meta, kl_target=0.3, target_entropy_start=0.45, target_entropy_horizon=4)


def make_moved_state():
    controller = make_controller()
    controller.update(entropy=0.96, kl=None)
    return controller.state_dict()


def test_two_updates_match_the_worked_example():
    controller = make_controller(beta=0.04, kl_target=0.08, kl_horizon=10, kl_ctl_step_size=0.2)
    controller.update(entropy=0.96, kl=0.12)
    assert controller.entropy_ema == pytest.approx(0.96)
    assert controller.tau == pytest.approx(0.9465, abs=1e-4)
    assert controller.beta == pytest.approx(0.0408)

    controller.update(entropy=0.90, kl=None)
    assert controller.entropy_ema == pytest.approx(0.954)
    assert controller.tau == pytest.approx(0.8985, abs=1e-4)
    assert controller.beta == pytest.approx(0.0408)


def test_the_warm_up_and_missing_measurements_leave_no_trace():
    controller = make_controller(tau_warmup_steps=2)
    for entropy in (0.1, 0.1, None, math.nan):
        controller.update(entropy, kl=math.inf)
    assert controller.tau == 1
    assert controller.entropy_ema is None

    controller.update(entropy=0.96, kl=None)
    assert controller.entropy_ema == 0.96


@pytest.mark.parametrize(
    ("settings", "entropy", "tau"), [({}, 1, 0.25), ({}, 0, 10), ({"tau_max": 0}, 0.8, math.exp(5))]
)
def test_tau_stays_within_its_bounds(settings, entropy, tau):
    controller = make_controller(tau_lr=100, **settings)
    controller.update(entropy, kl=None)
    assert controller.tau == pytest.approx(tau)


def test_the_step_can_follow_the_learning_rate_schedule():
    controller = make_controller(follow_lr_schedule=True)
    controller.update(entropy=0.95, kl=None, lr_scale=0.5)
    assert controller.tau == pytest.approx(math.exp(-0.025))


def test_a_kl_coefficient_stays_positive():
    assert adapt_to_kl(1.0, kl=0.0, target=1, horizon=0.5, step_size=1) == 1e-6


def test_the_entropy_target_moves_linearly_over_its_horizon():
    controller = make_controller(target_entropy_start=1.0, target_entropy_horizon=3)
    targets = [controller.update(entropy=None, kl=None)["maxent/target_entropy"] for _ in range(4)]
    assert targets == pytest.approx([0.95, 0.9, 0.85, 0.85])


def test_without_a_horizon_the_final_target_applies_at_once():
    assert make_controller(target_entropy_final=0.5).target_entropy(1) == 0.5


def test_without_a_target_nothing_is_logged():
    assert make_controller(target_entropy=None).update(entropy=0.5, kl=None) == {}


def test_meta_steps_replace_both_rules_at_their_interval():
    controller = make_meta_controller()
    controller.update(entropy=0.95, kl=0.9)
    assert controller.tau == 1
    assert controller.beta == 0

    metrics = controller.update(entropy=0.95, kl=0.9)
    assert controller.tau == pytest.approx(0.85)  # the target has moved to 0.65 by now
    assert controller.beta == pytest.approx(0.2)
    assert metrics["maxent/meta/beta_grad"] == pytest.approx(0.6)


def test_a_meta_step_reports_the_bound_that_it_hits():
    controller = make_meta_controller()
    for _ in range(2):
        controller.update(entropy=0.95, kl=0.9)
    for _ in range(4):
        metrics = controller.update(entropy=0.85, kl=0.0)
    assert controller.beta == 0
    assert metrics["maxent/meta/beta_bound_hit"] == 1
    assert metrics["maxent/meta/tau_bound_hit"] == 0


def test_the_saved_state_has_the_log_of_tau_and_a_version():
    state = make_moved_state()
    assert state["tau_log"] == math.log(state["tau"])
    assert state["meta"]["version"] == 1


def test_saved_values_beat_the_config():
    controller = make_controller(tau=3)
    controller.load_state_dict(make_moved_state())
    assert controller.tau == pytest.approx(0.9465, abs=1e-4)


def test_the_config_beats_saved_values_on_request():
    controller = make_controller(tau=3, overwrite_from_config=True)
    controller.load_state_dict(make_moved_state())
    assert controller.tau == 3


@pytest.mark.parametrize(("key", "value"), [("tau", -1), ("beta", "x")])
def test_a_corrupt_state_is_refused(key, value):
    with pytest.raises(ValueError, match=f"'{key}': {value!r}"):
        make_controller().load_state_dict(make_moved_state() | {key: value})


def test_an_empty_state_is_refused():
    with pytest.raises(ValueError, match="'tau'"):
        make_controller().load_state_dict({})
