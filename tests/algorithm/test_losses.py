"""The PPO, listwise and likelihood losses, the KL estimate, and the entropy gate."""

import itertools
import math

import pytest
import torch
from omegaconf import OmegaConf
from torch import tensor
from verl.trainer.ppo import core_algos

from orarl.algorithm.losses import gated_entropy_coef, likelihood_loss, listwise_loss, token_kl
from orarl.algorithm.policy_losses import ppo_loss
from tests.helpers.losses import gradient, make_loss_inputs

# Three rows of two tokens, whose log-probs sum to -1, -2 and -3.
LISTWISE_LOG_PROBS = tensor([[-0.5], [-1], [-1.5]]).repeat(1, 2)
LISTWISE_WEIGHTS = tensor([0.5, 0.3, 0.2])
LISTWISE_LOSS = 1.1076


@pytest.mark.parametrize("clip_high", [0.2, 0.28])
def test_ppo_agrees_with_verl_in_value_and_gradient(clip_high):
    torch.manual_seed(0)
    log_probs = torch.randn(16, 9, requires_grad=True)
    old_log_probs = torch.randn(16, 9)
    advantages = torch.randn(16, 9)
    mask = torch.rand(16, 9) < 0.7
    config = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": clip_high, "global_batch_info": {}}
    expected, verl_metrics = core_algos.compute_policy_loss_vanilla(
        old_log_probs, log_probs, advantages, mask, "token-mean", OmegaConf.create(config)
    )

    inputs = make_loss_inputs(log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask)
    loss, metrics = ppo_loss(inputs, clip_high=clip_high)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(loss, log_probs), gradient(expected, log_probs))
    assert metrics["actor/clip_fraction"].item() == pytest.approx(verl_metrics["actor/pg_clipfrac"])


def test_a_huge_log_ratio_gives_a_finite_loss_and_gradient():
    log_probs = tensor([[200.0, -200, 200, -200]], requires_grad=True)
    zeros = torch.zeros(1, 4)
    loss, _ = ppo_loss(make_loss_inputs(log_probs, old_log_probs=zeros, advantages=tensor([[1.0, 1, -1, -1]])))
    assert loss.isfinite()
    assert gradient(loss + token_kl(log_probs, zeros).sum(), log_probs).isfinite().all()


def test_the_listwise_loss_matches_the_worked_example_and_its_clip_is_zero_on_policy():
    loss, metrics = listwise_loss(make_loss_inputs(LISTWISE_LOG_PROBS, maxent_weight=LISTWISE_WEIGHTS), clip_coef=1)
    assert loss.item() == pytest.approx(LISTWISE_LOSS, abs=1e-4)
    assert metrics["actor/listwise_clip_loss"].item() == pytest.approx(0, abs=1e-4)


def test_the_listwise_loss_can_use_mean_log_probs():
    inputs = make_loss_inputs(2 * LISTWISE_LOG_PROBS, maxent_weight=LISTWISE_WEIGHTS)
    loss, _ = listwise_loss(inputs, length_normalize_policy=True)
    assert loss.item() == pytest.approx(LISTWISE_LOSS, abs=1e-4)


def test_the_listwise_clip_limits_only_the_rows_above_the_baseline():
    old_log_probs = LISTWISE_LOG_PROBS - math.log(2) / 2  # so every sequence ratio is 2
    inputs = make_loss_inputs(LISTWISE_LOG_PROBS, old_log_probs=old_log_probs, maxent_weight=LISTWISE_WEIGHTS)
    loss, _ = listwise_loss(inputs, clip_coef=0.5)
    assert loss.item() == pytest.approx(LISTWISE_LOSS - 0.5 * (1.2 / 6 - 2 / 6), abs=1e-4)


def test_the_likelihood_loss_matches_the_worked_example():
    log_probs = tensor([[0.3, 0.5], [0.7, 0.1]]).log().requires_grad_()
    loss, metrics = likelihood_loss(make_loss_inputs(log_probs, forced_mask=tensor([[0, 1], [0, 1]])))
    torch.testing.assert_close(-2 * gradient(loss, log_probs), tensor([[0.4, 0.5], [-0.4, 0.1]]))
    assert metrics["likelihood/label_probability"].item() == pytest.approx(0.3)


@pytest.mark.parametrize("group_size", [2, 3])
def test_the_expected_gradient_of_the_likelihood_loss_is_that_of_the_labels_probability(group_size):
    # The policy draws one of three reasonings, and then gives the label a probability that depends on which.
    torch.manual_seed(0)
    logits = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    reasoning_log_probs = logits[0].log_softmax(0)
    label_log_probs = logits[1].sigmoid().log()

    expected_loss = 0
    for draw in itertools.product(range(3), repeat=group_size):
        drawn = list(draw)
        log_probs = torch.stack([reasoning_log_probs[drawn], label_log_probs[drawn]], dim=1)
        loss, _ = likelihood_loss(make_loss_inputs(log_probs, forced_mask=tensor([[0, 1]] * group_size)))
        draw_probability = reasoning_log_probs[drawn].sum().exp().detach()
        expected_loss = expected_loss + draw_probability * loss

    label_probability = (reasoning_log_probs + label_log_probs).exp().sum()
    torch.testing.assert_close(gradient(expected_loss, logits), gradient(-label_probability, logits))


@pytest.mark.parametrize(("kl", "coef"), [(0, 2), (0.02, 1.5), (0.04, 1), (0.06, 2 / 3), (1, 0.5)])
def test_the_entropy_gate_falls_as_kl_rises(kl, coef):
    assert gated_entropy_coef(1, kl) == pytest.approx(coef)


def test_the_entropy_gate_at_most_doubles_the_bonus():
    assert gated_entropy_coef(1, kl=0, gain=5) == 2


def test_a_trust_zone_has_no_bonus_above_the_target():
    assert gated_entropy_coef(1, kl=0.05, trust=True) == 0


def test_kl_pulls_back_the_tokens_that_rose_most_and_stays_finite():
    log_probs = tensor([6.0, -3.0, -600.0], requires_grad=True)
    kl = token_kl(log_probs, torch.zeros(3)).sum()
    assert gradient(kl, log_probs).tolist() == pytest.approx([0.9975, -19.0855, 0], abs=1e-4)
