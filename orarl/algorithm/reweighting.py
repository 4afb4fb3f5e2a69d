"""Two other ways to weight rows: xDr.GRPO within a group, and SEED between groups."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.algorithm.groups import BlockStatistics, row_means, stack_into_blocks
from orarl.algorithm.maxent import find_weighted_groups, weight_entropy
from orarl.batch import Metrics, with_columns
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto


def apply_xdr_weights(data: DataProto, *, max_new_tokens: int, tau: float = 0.05) -> tuple[DataProto, Metrics]:
    """Multiply each row's advantage A by K * softmax(A * length / max_new_tokens / tau), over its group of K rows.

    `tau=inf` changes nothing, and `tau=0` shares the weight equally among the best rows.
    """
    if not tau >= 0:
        raise ValueError(f"tau={tau} must not be negative.")
    if tau == math.inf:
        return with_columns(data), {}
    utilities = row_means(data, "advantages") * data.batch["response_mask"].sum(1) / max_new_tokens

    factors = torch.ones_like(utilities)
    statistics = BlockStatistics()
    for block in stack_into_blocks(find_weighted_groups(data)):
        weights = _softmax_with_temperature(utilities[block], tau)
        factors[block] = block.shape[1] * weights
        statistics.add(effective_rows=weight_entropy(weights).exp())
    return _scale_advantages(data, factors), {"xdr/effective_rows": statistics.reduce("effective_rows")}


def _softmax_with_temperature(utilities: Tensor, tau: float) -> Tensor:  # [G, K]
    if tau > 0:
        return (utilities / tau).softmax(1)
    is_best = (utilities == utilities.amax(1, keepdim=True)).double()
    return is_best / is_best.sum(1, keepdim=True)


def apply_seed_weights(
    data: DataProto, *, answers: Sequence[Hashable | None], alpha: float = 0.0417
) -> tuple[DataProto, Metrics]:
    """Shrink the advantages of the groups whose responses disagree, by the entropy of their clusters.

    `answers` has the final answer parsed from each response. Equal ones form a cluster, but None equals nothing.
    """
    if not alpha >= 0:
        raise ValueError(f"alpha={alpha} must not be negative.")
    mean_log_probs = row_means(data, "rollout_log_probs")

    factors = torch.ones_like(mean_log_probs)
    statistics = BlockStatistics()
    for rows in find_weighted_groups(data):
        row_masses = mean_log_probs[rows].softmax(0)
        cluster_keys = [object() if answers[row] is None else answers[row] for row in rows]
        cluster_masses = [row_masses[members].sum() for members in group_rows(cluster_keys).values()]
        entropy = weight_entropy(torch.stack(cluster_masses))
        max_entropy = math.log(max(2, len(rows)))
        factor = 1 / (1 + alpha * entropy / max_entropy)
        factors[rows] = factor
        statistics.add(entropy=entropy, factor=factor)
    return _scale_advantages(data, factors), {
        "seed/semantic_entropy": statistics.reduce("entropy"),
        "seed/factor": statistics.reduce("factor"),
    }


def _scale_advantages(data: DataProto, factors: Tensor) -> DataProto:
    factors = factors.float()
    return with_columns(data, advantages=data.batch["advantages"] * factors[:, None], maxent_factor=factors)
