"""Two other ways to weight rows: xDr.GRPO within a group, and SEED between groups."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orarl.algorithm.groups import Tally, blocks, group_rows, row_means
from orarl.algorithm.maxent import weight_entropy
from orarl.batch import Metrics, oracle_rows, with_columns

if TYPE_CHECKING:
    from verl import DataProto


def apply_xdr_weights(data: DataProto, *, max_new_tokens: int, tau: float = 0.05) -> tuple[DataProto, Metrics]:
    """Multiply each row's advantage, and so its loss, by G * softmax(A * length / max_new_tokens / tau).

    `tau=inf` changes nothing, and `tau=0` shares the weight equally among the best rows.
    """
    if not tau >= 0:
        raise ValueError(f"tau={tau} must not be negative")
    if tau == math.inf:
        return with_columns(data), {}
    utilities = row_means(data, "advantages") * data.batch["response_mask"].sum(1) / max_new_tokens
    factors, tally = torch.ones_like(utilities), Tally()
    for rows in blocks(_valid_groups(data)):
        best = (utilities[rows] == utilities[rows].amax(1, keepdim=True)).double()
        weights = (utilities[rows] / tau).softmax(1) if tau else best / best.sum(1, keepdim=True)
        factors[rows] = rows.shape[1] * weights
        tally.add(effective_rows=weight_entropy(weights).exp())
    return _scale(data, factors), {"xdr/effective_rows": tally.reduce("effective_rows")}


def apply_seed_weights(
    data: DataProto, *, answers: Sequence[Hashable | None], alpha: float = 0.0417
) -> tuple[DataProto, Metrics]:
    """Shrink the advantages of groups whose rows disagree on the answer. Each None in `answers` is its own cluster."""
    if not alpha >= 0:
        raise ValueError(f"alpha={alpha} must not be negative")
    log_probs = row_means(data, "rollout_log_probs")
    factors, tally = torch.ones_like(log_probs), Tally()
    for rows in _valid_groups(data):
        mass = log_probs[rows].softmax(0)
        clusters = group_rows(object() if answers[row] is None else answers[row] for row in rows)
        entropy = weight_entropy(torch.stack([mass[members].sum() for members in clusters.values()]))
        factors[rows] = factor = 1 / (1 + alpha * entropy / math.log(max(2, len(rows))))
        tally.add(semantic_entropy=entropy, factor=factor)
    return _scale(data, factors), {f"seed/{name}": tally.reduce(name) for name in ("semantic_entropy", "factor")}


def _valid_groups(data: DataProto) -> list[list[int]]:
    valid = ~oracle_rows(data) & data.batch["response_mask"].any(1).numpy()
    return list(group_rows(data.non_tensor_batch["uid"], valid).values())


def _scale(data: DataProto, factors: Tensor) -> DataProto:
    factors = factors.float()
    return with_columns(data, advantages=data.batch["advantages"] * factors[:, None], maxent_factor=factors)
