"""The objectives that other trainers also have, against those trainers' own functions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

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
from tests.helpers.losses import gradient, make_loss_inputs

AGGREGATIONS = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


class LossPair(NamedTuple):
    """One of our losses, and verl's with the clips that make it the same."""

    ours: Callable
    verl: Callable
    verl_clip_low: float
    verl_clip_high: float


LOSS_PAIRS = {
    "ppo": LossPair(partial(ppo_loss, clip_high=0.28), core_algos.compute_policy_loss_vanilla, 0.2, 0.28),
    "gspo": LossPair(partial(gspo_loss, clip_low=0.1, clip_high=0.2), core_algos.compute_policy_loss_gspo, 0.1, 0.2),
    "cispo": LossPair(partial(cispo_loss, cap=5), core_algos.compute_policy_loss_cispo, 1, 4),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_ragged_mask(rows, width):
    return torch.arange(width) < torch.randint(1, width + 1, (rows, 1))


def make_batch(rewards, mask, uids):
    tensors = {"token_level_rewards": rewards, "response_mask": mask.long(), "attention_mask": mask.long()}
    return DataProto.from_dict(tensors, {"uid": np.array(uids, dtype=object)})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("token-mean", 1.25),
        ("seq-mean-token-mean", 1.5),
        ("seq-mean-token-sum", 2.5),
        ("seq-mean-token-sum-norm", 0.625),
    ],
)
def test_each_aggregation_matches_the_worked_example(name, expected):
    losses = tensor([[2.0, 9, 9], [1, 1, 1]])
    mask = tensor([[True, False, False], [True, True, True]])
    aggregate = Aggregation(name, max_response_tokens=4)
    assert aggregate(make_loss_inputs(losses, mask=mask), losses).item() == expected


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("pair", LOSS_PAIRS.values(), ids=LOSS_PAIRS)
def test_the_policy_losses_agree_with_verl_in_value_and_gradient(pair, aggregation):
    log_probs = torch.randn(16, 9, requires_grad=True)
    old_log_probs = torch.randn(16, 9)
    advantages = torch.randn(16, 9)
    mask = make_ragged_mask(16, 9)
    config = ActorConfig(
        clip_ratio_low=pair.verl_clip_low,
        clip_ratio_high=pair.verl_clip_high,
        strategy="fsdp",
        rollout_n=1,
        ppo_micro_batch_size_per_gpu=1,
    )
    config.global_batch_info["loss_scale_factor"] = 12
    expected, verl_metrics = pair.verl(old_log_probs, log_probs, advantages, mask, aggregation, config)

    inputs = make_loss_inputs(log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask)
    loss, metrics = pair.ours(inputs, aggregate=Aggregation(aggregation, max_response_tokens=12))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(loss, log_probs), gradient(expected, log_probs))
    assert metrics["actor/clip_fraction"].item() > 0
    assert metrics["actor/clip_fraction"].item() == pytest.approx(verl_metrics["actor/pg_clipfrac"])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_leaving_out_rows_of_zero_advantage_changes_no_aggregation(aggregation):
    log_probs = torch.randn(6, 5, requires_grad=True)
    mask = make_ragged_mask(6, 5)
    advantages = tensor([1.0, -2, 3, 0, 0, 0])[:, None].expand(6, 5)
    objective = Objective(chosen_terms(AlgorithmConfig(aggregation=aggregation), 5))
    expected, _ = objective(make_loss_inputs(log_probs, advantages=advantages, mask=mask))

    nonzero_rows = make_loss_inputs(log_probs[:3], advantages=advantages[:3], mask=mask[:3])
    computed_share = {"tokens": (mask[:3].sum() / mask.sum()).item(), "rows": 0.5}
    loss, _ = objective(replace(nonzero_rows, meta={"computed_share": computed_share}))
    torch.testing.assert_close(loss, expected)


def test_luffy_matches_the_worked_example():
    log_probs = tensor([[0.1], [0.1]]).log().requires_grad_()
    inputs = make_loss_inputs(log_probs, old_log_probs=log_probs.detach() - 1, advantages=tensor([[0.875], [-0.125]]))
    inputs = replace(inputs, is_oracle=tensor([True, False]))
    loss = luffy_loss(inputs, aggregate=Aggregation("seq-mean-token-sum"), gamma=0.1)
    torch.testing.assert_close(2 * gradient(loss, log_probs), tensor([[-0.25 * 0.875], [0.125 * torch.e]]))


def test_rloo_agrees_with_verl_except_that_a_row_alone_gets_nothing():
    mask = make_ragged_mask(10, 4)
    uids = list("aabbbccccd")
    rewards = torch.rand(10, 4) * mask
    expected, _ = core_algos.compute_rloo_outcome_advantage(rewards, mask, np.array(uids))
    result, _ = compute_rloo_advantages(make_batch(rewards, mask, uids))
    torch.testing.assert_close(result.batch["advantages"][:-1], expected[:-1])
    assert not result.batch["advantages"][-1].any()


def test_reinforce_pp_agrees_with_verl_also_across_a_tools_output():
    is_tool_output = torch.arange(6) == 2
    mask = make_ragged_mask(10, 6) & ~is_tool_output
    rewards = torch.randn(10, 6) * mask
    config = SimpleNamespace(gamma=1)
    expected, _ = core_algos.compute_reinforce_plus_plus_outcome_advantage(rewards, mask.long(), config)
    result, _ = compute_reinforce_pp_advantages(make_batch(rewards, mask, list(range(10))))
    torch.testing.assert_close(result.batch["advantages"], expected)


@pytest.mark.parametrize("mask", [[[1], [1]], [[1], [0]], [[0], [0]]])
def test_reinforce_pp_finds_nothing_in_equal_rewards(mask):
    result, _ = compute_reinforce_pp_advantages(make_batch(torch.full((2, 1), 0.3), tensor(mask), [0, 1]))
    assert result.batch["advantages"].tolist() == [[0], [0]]


def test_the_overlong_penalty_agrees_with_trl():
    lengths = [1, 80, 81, 90, 100]
    mask = torch.arange(100) < tensor(lengths)[:, None]
    result, _ = apply_overlong_penalty(make_batch(torch.zeros(5, 100), mask, [0] * 5), token_limit=100, share=0.2)
    expected = get_soft_overlong_punishment(100, 20)([[0] * length for length in lengths])
    assert expected[-2:] == [-0.5, -1]
    assert result.batch["token_level_rewards"].sum(1).tolist() == pytest.approx(expected)


def test_masked_importance_weights_agree_with_verl():
    log_ratio = torch.randn(8, 9)
    expected, _ = compute_rollout_correction_weights(log_ratio, torch.ones(8, 9), "token", "0.5_5.0")
    torch.testing.assert_close(Importance(cap=0, bounds=(0.5, 5))(log_ratio), expected)


def test_an_importance_weight_outside_its_bounds_becomes_zero():
    weights = Importance(cap=0, bounds=(0.5, 5))(tensor([0.4, 1.5, 6]).log())
    assert weights.tolist() == pytest.approx([0, 1.5, 0])


def test_distillation_agrees_with_trl_in_gradient_and_with_verl_in_kl():
    student_logits = torch.randn(4, 5, 7, requires_grad=True)
    teacher_logits = torch.randn(4, 5, 7)
    ids = torch.randint(7, (4, 5))
    mask = make_ragged_mask(4, 5)

    def log_probs_of_ids(logits):
        return logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]

    log_probs = log_probs_of_ids(student_logits)
    teacher_log_probs = log_probs_of_ids(teacher_logits)
    inputs = make_loss_inputs(log_probs, mask=mask, teacher_log_probs=teacher_log_probs, teacher_mask=mask)
    loss, metrics = distillation_loss(replace(inputs, meta={"total_teacher_tokens": mask.sum()}), coef=1)

    trl_losses = compute_sampled_token_self_distillation_loss(student_logits, teacher_logits, ids, distillation_alpha=1)
    torch.testing.assert_close(gradient(loss, student_logits), gradient(trl_losses[mask].mean(), student_logits))
    verl_kl = core_algos.kl_penalty(log_probs.detach(), teacher_log_probs, "k1")
    torch.testing.assert_close(metrics["teacher/kl"], verl_kl[mask].mean())
