import itertools
import math

import pytest
import torch
from omegaconf import OmegaConf
from torch import tensor
from verl.trainer.ppo import core_algos

from orarl.algorithm import LossInputs
from orarl.algorithm.losses import gated_entropy_coef, likelihood_loss, listwise_loss, token_kl
from orarl.algorithm.policy_losses import ppo_loss


def inputs(log_probs, old=None, advantages=None, mask=None, **columns):
    mask = torch.ones(log_probs.shape, dtype=torch.bool) if mask is None else mask
    return LossInputs(
        log_probs=log_probs,
        old_log_probs=log_probs.detach() if old is None else old,
        advantages=advantages,
        response_mask=mask,
        is_oracle=torch.zeros(len(mask), dtype=torch.bool),
        group=torch.zeros(len(mask)),
        columns=columns,
        total_tokens=int(mask.sum()),
        total_rows=len(mask),
        total_groups=1,
    )


@pytest.mark.parametrize("high", [0.2, 0.28])
def test_ppo_agrees_with_verl_in_value_and_gradient(high):
    torch.manual_seed(0)
    new, old, advantages = torch.randn(3, 16, 9).unbind()
    new, mask = new.clone().requires_grad_(), torch.rand(16, 9) < 0.7
    config = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": high, "global_batch_info": {}}
    theirs, their_metrics = core_algos.compute_policy_loss_vanilla(
        old, new, advantages, mask, "token-mean", OmegaConf.create(config)
    )
    ours, metrics = ppo_loss(inputs(new, old, advantages, mask), clip_high=high)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, new), torch.autograd.grad(theirs, new))
    assert metrics["actor/clip_fraction"].item() == pytest.approx(their_metrics["actor/pg_clipfrac"])


def test_a_huge_log_ratio_has_a_finite_gradient():
    new = tensor([[200.0, -200, 200, -200]], requires_grad=True)
    loss, _ = ppo_loss(inputs(new, torch.zeros(1, 4), tensor([[1.0, 1, -1, -1]])))
    (loss + token_kl(new, torch.zeros(1, 4)).sum()).backward()
    assert loss.isfinite() and new.grad.isfinite().all()


def test_listwise_worked_example_and_its_clip():
    sums, weights = tensor([[-0.5], [-1], [-1.5]]).repeat(1, 2), tensor([0.5, 0.3, 0.2])
    loss, metrics = listwise_loss(inputs(sums, maxent_weight=weights), clip_coef=1)
    assert (loss.item(), metrics["actor/listwise_clip_loss"].item()) == pytest.approx((1.1076, 0), abs=1e-4)
    normalised, _ = listwise_loss(inputs(2 * sums, maxent_weight=weights), length_normalize_policy=True)
    assert normalised.item() == pytest.approx(1.1076, abs=1e-4)
    moved, _ = listwise_loss(inputs(sums, sums - math.log(2) / 2, maxent_weight=weights), clip_coef=0.5)  # ratio 2
    assert moved.item() == pytest.approx(1.1076 - 0.5 * (1.2 / 6 - 2 / 6), abs=1e-4)


def test_likelihood_worked_example():
    log_probs = tensor([[0.3, 0.5], [0.7, 0.1]]).log().requires_grad_()
    loss, metrics = likelihood_loss(inputs(log_probs, forced_mask=tensor([[0, 1], [0, 1]])))
    torch.testing.assert_close(torch.autograd.grad(loss, log_probs)[0] * -2, tensor([[0.4, 0.5], [-0.4, 0.1]]))
    assert metrics["likelihood/label_probability"].item() == pytest.approx(0.3)


@pytest.mark.parametrize("n", [2, 3])
def test_likelihoods_expected_gradient_is_that_of_the_labels_probability(n):
    """A policy that draws one of three reasonings, and then gives the label a probability that depends on it."""
    torch.manual_seed(0)
    logits = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    reasoning, label = logits[0].log_softmax(0), logits[1].sigmoid().log()
    expected = 0
    for drawn in map(list, itertools.product(range(3), repeat=n)):
        rows = torch.stack([reasoning[drawn], label[drawn]], 1)
        loss, _ = likelihood_loss(inputs(rows, forced_mask=tensor([[0, 1]] * n)))
        expected = expected + reasoning[drawn].sum().exp().detach() * loss
    gradient = torch.autograd.grad(expected, logits, retain_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(-(reasoning + label).exp().sum(), logits))


def test_the_entropy_gate():
    assert [gated_entropy_coef(1, kl) for kl in (0, 0.02, 0.04, 0.06, 1)] == pytest.approx([2, 1.5, 1, 2 / 3, 0.5])
    assert (gated_entropy_coef(1, 0, gain=5), gated_entropy_coef(1, 0.05, trust=True)) == (2, 0)


def test_kl_pulls_back_the_tokens_that_rose_most_and_stays_finite():
    log_probs = torch.tensor([6.0, -3.0, -600.0], requires_grad=True)
    token_kl(log_probs, torch.zeros(3)).sum().backward()
    assert log_probs.grad.tolist() == pytest.approx([0.9975, -19.0855, 0], abs=1e-4)
