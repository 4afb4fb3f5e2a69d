"""The objectives that other trainers also have, against those trainers' own functions."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor
from trl.experimental.sdft.loss_utils import compute_sampled_token_self_distillation_loss
from trl.rewards import get_soft_overlong_punishment
from verl import DataProto
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.workers.config import ActorConfig

from orarl.algorithm.advantages import compute_reinforce_pp_advantages, compute_rloo_advantages
from orarl.algorithm.aggregation import Aggregation
from orarl.algorithm.importance import Importance
from orarl.algorithm.objective import Objective
from orarl.algorithm.policy_losses import cispo_loss, distillation_loss, gspo_loss, luffy_loss, ppo_loss
from orarl.algorithm.settings import AlgorithmConfig
from orarl.algorithm.shaping import apply_overlong_penalty
from orarl.algorithm.terms import chosen_terms
from tests.algorithm.test_losses import inputs

AGGREGATIONS = {
    "token-mean": 1.25,
    "seq-mean-token-mean": 1.5,
    "seq-mean-token-sum": 2.5,
    "seq-mean-token-sum-norm": 0.625,
}
LOSSES = {  # ours, verl's, and verl's two clips
    "ppo": (ppo_loss, {"clip_high": 0.28}, core_algos.compute_policy_loss_vanilla, 0.2, 0.28),
    "gspo": (gspo_loss, {"clip_low": 0.1, "clip_high": 0.2}, core_algos.compute_policy_loss_gspo, 0.1, 0.2),
    "cispo": (cispo_loss, {"cap": 5}, core_algos.compute_policy_loss_cispo, 1, 4),
}


def ragged(rows, width):
    return torch.arange(width) < torch.randint(1, width + 1, (rows, 1))


def batch(rewards, mask, groups):
    tensors = {"token_level_rewards": rewards, "response_mask": mask.long(), "attention_mask": mask.long()}
    return DataProto.from_dict(tensors, {"uid": np.array(groups, dtype=object)})


def gradient(loss, log_probs):
    return torch.autograd.grad(loss, log_probs, retain_graph=True)[0]


@pytest.mark.parametrize("name", AGGREGATIONS)
def test_aggregation_worked_example(name):
    losses, mask = tensor([[2.0, 9, 9], [1, 1, 1]]), tensor([[True, False, False], [True] * 3])
    assert Aggregation(name, 4)(inputs(losses, mask=mask), losses).item() == AGGREGATIONS[name]


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("name", LOSSES)
def test_losses_agree_with_verl_in_value_and_gradient(name, aggregation):
    torch.manual_seed(0)
    loss, settings, reference, low, high = LOSSES[name]
    new, old, advantages = torch.randn(3, 16, 9).unbind()
    new, mask = new.clone().requires_grad_(), ragged(16, 9)
    required = {"strategy": "fsdp", "rollout_n": 1, "ppo_micro_batch_size_per_gpu": 1}
    config = ActorConfig(clip_ratio_low=low, clip_ratio_high=high, **required)
    config.global_batch_info["loss_scale_factor"] = 12
    theirs, their_metrics = reference(old, new, advantages, mask, aggregation, config)
    ours, metrics = loss(inputs(new, old, advantages, mask), aggregate=Aggregation(aggregation, 12), **settings)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradient(ours, new), gradient(theirs, new))
    assert 0 < metrics["actor/clip_fraction"].item() == pytest.approx(their_metrics["actor/pg_clipfrac"])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_leaving_out_rows_of_zero_advantage_changes_no_aggregation(aggregation):
    torch.manual_seed(0)
    new, mask = torch.randn(6, 5, requires_grad=True), ragged(6, 5)
    advantages = tensor([1.0, -2, 3, 0, 0, 0])[:, None].expand(6, 5)
    objective = Objective(chosen_terms(AlgorithmConfig(aggregation=aggregation), 5))
    share = {"tokens": (mask[:3].sum() / mask.sum()).item(), "rows": 0.5}
    fewer = replace(inputs(new[:3], None, advantages[:3], mask[:3]), meta={"computed_share": share})
    torch.testing.assert_close(objective(fewer)[0], objective(inputs(new, None, advantages, mask))[0])


def test_luffy_worked_example():
    new = tensor([[0.1], [0.1]]).log().requires_grad_()
    given = replace(inputs(new, new.detach() - 1, tensor([[0.875], [-0.125]])), is_oracle=tensor([True, False]))
    loss = luffy_loss(given, aggregate=Aggregation("seq-mean-token-sum"), gamma=0.1)
    torch.testing.assert_close(2 * gradient(loss, new), tensor([[-0.25 * 0.875], [0.125 * torch.e]]))


def test_rloo_agrees_with_verl_except_that_a_row_alone_gets_nothing():
    torch.manual_seed(0)
    mask, groups = ragged(10, 4), list("aabbbccccd")
    rewards = torch.rand(10, 4) * mask
    theirs, _ = core_algos.compute_rloo_outcome_advantage(rewards, mask, np.array(groups))
    ours = compute_rloo_advantages(batch(rewards, mask, groups))[0].batch["advantages"]
    torch.testing.assert_close(ours[:-1], theirs[:-1])
    assert not ours[-1].any()


def test_reinforce_pp_agrees_with_verl_also_across_a_tools_output():
    torch.manual_seed(0)
    mask = ragged(10, 6) & (torch.arange(6) != 2)
    rewards = torch.randn(10, 6) * mask
    theirs, _ = core_algos.compute_reinforce_plus_plus_outcome_advantage(rewards, mask.long(), SimpleNamespace(gamma=1))
    ours = compute_reinforce_pp_advantages(batch(rewards, mask, list(range(10))))[0]
    torch.testing.assert_close(ours.batch["advantages"], theirs)


@pytest.mark.parametrize("mask", [[[1], [1]], [[1], [0]], [[0], [0]]])
def test_reinforce_pp_finds_nothing_in_equal_rewards(mask):
    data = batch(torch.full((2, 1), 0.3), tensor(mask), [0, 1])
    assert compute_reinforce_pp_advantages(data)[0].batch["advantages"].tolist() == [[0], [0]]


def test_the_overlong_penalty_agrees_with_trl():
    lengths = [1, 80, 81, 90, 100]
    mask = torch.arange(100) < tensor(lengths)[:, None]
    shaped, _ = apply_overlong_penalty(batch(torch.zeros(5, 100), mask, [0] * 5), token_limit=100, share=0.2)
    theirs = get_soft_overlong_punishment(100, 20)([[0] * length for length in lengths])
    assert shaped.batch["token_level_rewards"].sum(1).tolist() == pytest.approx(theirs)
    assert theirs[-2:] == [-0.5, -1]


def test_masked_importance_weights_agree_with_verl():
    torch.manual_seed(0)
    log_ratio = torch.randn(8, 9)
    theirs, _ = compute_rollout_correction_weights(log_ratio, torch.ones(8, 9), "token", "0.5_5.0")
    torch.testing.assert_close(Importance(0, (0.5, 5))(log_ratio), theirs)
    assert Importance(0, (0.5, 5))(tensor([0.4, 1.5, 6]).log()).tolist() == pytest.approx([0, 1.5, 0])


def test_distillation_agrees_with_trl_in_gradient_and_with_verl_in_its_advantage():
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 4, 5, 7).unbind()
    student, ids, mask = student.clone().requires_grad_(), torch.randint(7, (4, 5)), ragged(4, 5)
    new, taught = (logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0] for logits in (student, teacher))
    given = inputs(new, mask=mask, teacher_log_probs=taught, teacher_mask=mask)
    ours, metrics = distillation_loss(replace(given, meta={"total_teacher_tokens": mask.sum()}), coef=1)
    theirs = compute_sampled_token_self_distillation_loss(student, teacher, ids, distillation_alpha=1)
    torch.testing.assert_close(gradient(ours, student), gradient(theirs[mask].mean(), student))
    torch.testing.assert_close(metrics["teacher/kl"], core_algos.kl_penalty(new.detach(), taught, "k1")[mask].mean())
