"""MaxEnt weights over the rows of a group, as a factor on advantages or as the target of the listwise loss."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.groups import (
    BlockStatistics,
    require_columns,
    require_finite,
    row_means,
    row_rewards,
    stack_into_blocks,
)
from orarl.batch import Metrics, oracle_rows, take, with_columns
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto

MIN_MASS = 1e-12  # a smaller probability or sum counts as 0
# A group is active, and so is reweighted, only if its values span more than this.
MIN_ADVANTAGE_RANGE = 1e-6
MIN_Q_RANGE = 1e-8


def target_mass(utilities: Tensor, q_temperature: float = 1.0, q_epsilon: float = 1e-6) -> Tensor:  # [..., K]
    """Return the target distribution q: the softmax of the utilities, with at least `q_epsilon` on every row."""
    size = utilities.shape[-1]
    if not q_temperature > 0:
        raise ValueError(f"q_temperature={q_temperature} must be positive.")
    if not 0 <= q_epsilon * max(1, size) < 1:
        raise ValueError(f"q_epsilon={q_epsilon} must be at least 0 and below 1/{size}.")
    require_finite(utilities, "utility")
    softmax = (utilities.detach().double() / q_temperature).softmax(-1)
    return (1 - size * q_epsilon) * softmax + q_epsilon


@torch.no_grad()
def maxent_weights(
    q: Tensor,  # [K] or [G, K]
    ref_log_probs: Tensor | None = None,  # like q: the sum over each row's loss tokens
    tokens: Tensor | None = None,  # like q: the number of each row's loss tokens
    *,
    tau: float = 1.0,
    beta: float = 0.0,
    length_normalize_ref: bool = True,
    token_reweight: bool = False,
) -> Tensor:  # like q
    """Return the weights softmax((log q + beta * ref_log_probs) / tau). `q` need not be normalised."""
    if not tau > 0:
        raise ValueError(f"tau={tau} must be positive.")
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta={beta} must be finite and not negative.")
    if beta > 0 and ref_log_probs is None:
        raise ValueError(f"beta={beta} needs reference log-probs.")
    if tokens is None and (token_reweight or (beta > 0 and length_normalize_ref)):
        raise ValueError("token_reweight and length_normalize_ref need token counts.")
    require_finite(q, "q")
    _check_like_q(ref_log_probs, "ref_log_probs", q)
    _check_like_q(tokens, "tokens", q)
    q = q.double()
    if q.numel() == 0:
        return q
    if (q < 0).any() or (q.sum(-1) <= 0).any():
        raise ValueError("q must not be negative, and must have a positive sum.")

    lengths = torch.ones_like(q) if tokens is None else tokens.double().clamp(min=1)
    logits = (q / q.sum(-1, keepdim=True)).clamp(min=MIN_MASS).log()
    if ref_log_probs is not None:
        divisor = lengths if length_normalize_ref else 1
        logits = logits + beta * ref_log_probs / divisor
    weights = (logits / tau).softmax(-1)
    if token_reweight:
        weights = weights * lengths
        weights = weights / weights.sum(-1, keepdim=True)
    return weights


def _check_like_q(values: Tensor | None, name: str, q: Tensor) -> None:
    if values is None:
        return
    if values.shape != q.shape:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but q has shape {tuple(q.shape)}.")
    require_finite(values, name)


def weight_entropy(weights: Tensor) -> Tensor:  # [..., K] -> [...]
    """Return the entropy of each group's weights, in nats."""
    return -(weights * weights.clamp(min=MIN_MASS).log()).sum(-1)


def find_weighted_groups(data: DataProto) -> list[list[int]]:
    """List each group's rows that take part in a reweighting, which are its policy rows that have loss tokens."""
    has_loss_tokens = data.batch["response_mask"].bool().any(1).numpy()
    takes_part = ~oracle_rows(data) & has_loss_tokens
    return list(group_rows(data.non_tensor_batch["uid"], takes_part).values())


def apply_maxent_weights(
    data: DataProto,
    *,
    tau: float = 1.0,
    q_temperature: float = 1.0,
    beta: float = 0.0,
    q_epsilon: float = 1e-6,
    length_normalize_ref: bool = True,
    token_reweight: bool = False,
) -> tuple[DataProto, Metrics]:
    """Shift each group's advantage toward its better policy rows.

    The signs, each group's sum of absolute advantages, and the oracles stay as they are. `tau=inf` returns the batch
    unchanged. `beta > 0` reads `ref_log_probs`.
    """
    if tau == math.inf:
        return with_columns(data), {}
    settings = _Settings(
        tau=tau,
        beta=beta,
        q_temperature=q_temperature,
        q_epsilon=q_epsilon,
        length_normalize_ref=length_normalize_ref,
        token_reweight=token_reweight,
    )
    batch_weights = _BatchWeights(data, settings)
    row_advantages = row_means(data, "advantages")
    require_finite(row_advantages, "advantage")

    factors = torch.ones_like(row_advantages)
    statistics = BlockStatistics()
    for block in batch_weights.blocks:
        group_size = block.shape[1]
        advantages = row_advantages[block]  # [G, K]
        weights = batch_weights.compute(block, utilities=advantages)
        # A row's factor is c * K * w, where c restores the group's sum of absolute advantages.
        mass_before = advantages.abs().sum(1, keepdim=True)
        mass_after = (group_size * weights * advantages.abs()).sum(1, keepdim=True)
        block_factors = mass_before / mass_after * group_size * weights

        is_active = (_value_range(advantages) > MIN_ADVANTAGE_RANGE) & (mass_after[:, 0] > MIN_MASS)
        factors[block[is_active]] = block_factors[is_active]
        batch_weights.record(weights, is_active)
        statistics.add(factor=block_factors[is_active])

    token_advantages = data.batch["advantages"]
    result = with_columns(
        data,
        advantages=token_advantages * factors.to(token_advantages.dtype)[:, None],
        maxent_factor=factors.float(),
        **batch_weights.columns(),
    )
    metrics = batch_weights.metrics()
    metrics["maxent/factor_min"] = statistics.reduce("factor", torch.min)
    metrics["maxent/factor_max"] = statistics.reduce("factor", torch.max)
    return result, metrics


def compute_listwise_targets(
    data: DataProto,
    *,
    tau: float = 1.0,
    q_temperature: float = 1.0,
    beta: float = 0.0,
    q_epsilon: float = 1e-6,
    length_normalize_ref: bool = True,
    token_reweight: bool = False,
    skip_zero_variance_groups: bool = False,
) -> tuple[DataProto, Metrics]:
    """Add `maxent_weight`, computed from the rewards, and keep only the rows that take part in the listwise loss."""
    settings = _Settings(
        tau=tau,
        beta=beta,
        q_temperature=q_temperature,
        q_epsilon=q_epsilon,
        length_normalize_ref=length_normalize_ref,
        token_reweight=token_reweight,
    )
    batch_weights = _BatchWeights(data, settings)
    rewards = row_rewards(data)

    keep = np.zeros(len(data), dtype=bool)
    for block in batch_weights.blocks:
        weights = batch_weights.compute(block, utilities=rewards[block])
        is_active = _value_range(batch_weights.q[block]) > MIN_Q_RANGE
        batch_weights.record(weights, is_active)
        kept_rows = block[is_active] if skip_zero_variance_groups else block
        keep[kept_rows.numpy()] = True
    return take(with_columns(data, **batch_weights.columns()), keep), batch_weights.metrics()


def _value_range(values: Tensor) -> Tensor:  # [G, K] -> [G]
    return values.amax(1) - values.amin(1)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The arguments of `target_mass` and `maxent_weights`."""

    tau: float
    beta: float
    q_temperature: float
    q_epsilon: float
    length_normalize_ref: bool
    token_reweight: bool


class _BatchWeights:
    """The q and the weights of a batch's rows, which are filled in block by block, and their metrics."""

    def __init__(self, data: DataProto, settings: _Settings) -> None:
        require_columns(data, tensors=("response_mask",), non_tensors=("uid",))
        self.settings = settings
        self.blocks = stack_into_blocks(find_weighted_groups(data))
        self.n_groups = len(set(data.non_tensor_batch["uid"]))
        self.tokens = data.batch["response_mask"].bool().count_nonzero(1)
        self.ref_log_probs = None
        if settings.beta > 0 and "ref_log_probs" in data.batch:
            self.ref_log_probs = row_means(data, "ref_log_probs") * self.tokens
        self.q = torch.zeros(len(data), dtype=torch.float64)
        self.weights = torch.zeros(len(data), dtype=torch.float64)
        self.statistics = BlockStatistics()

        # An empty block runs the checks on the settings, even for a batch that has no group.
        self.compute(torch.zeros(0, 1, dtype=torch.long), utilities=torch.zeros(0, 1))

    def compute(self, block: Tensor, utilities: Tensor) -> Tensor:  # all [G, K]
        """Compute, store and return a block's weights."""
        self.q[block] = target_mass(utilities, self.settings.q_temperature, self.settings.q_epsilon)
        self.weights[block] = maxent_weights(
            self.q[block],
            ref_log_probs=None if self.ref_log_probs is None else self.ref_log_probs[block],
            tokens=self.tokens[block],
            tau=self.settings.tau,
            beta=self.settings.beta,
            length_normalize_ref=self.settings.length_normalize_ref,
            token_reweight=self.settings.token_reweight,
        )
        return self.weights[block]

    def record(self, weights: Tensor, is_active: Tensor) -> None:
        """Count a block's active groups toward the metrics."""
        group_size = weights.shape[1]
        weights = weights[is_active]
        entropy = weight_entropy(weights)
        self.statistics.add(
            entropy=entropy,
            normalized_entropy=entropy / math.log(group_size),
            effective_rows=entropy.exp(),
            squared_deviation=(weights - 1 / group_size).square(),
            is_active=is_active,
        )

    def columns(self) -> dict[str, Tensor]:
        """Return the batch columns for q and the weights. Rows that take no part have 0."""
        return {"maxent_q": self.q.float(), "maxent_weight": self.weights.float()}

    def metrics(self) -> Metrics:
        """Return the metrics of the active groups."""
        statistics = self.statistics
        return {
            "maxent/tau": float(self.settings.tau),
            "maxent/beta": float(self.settings.beta),
            "maxent/weight_entropy": statistics.reduce("entropy"),
            "maxent/weight_entropy_min": statistics.reduce("entropy", torch.min),
            "maxent/weight_entropy_max": statistics.reduce("entropy", torch.max),
            "maxent/weight_entropy_norm": statistics.reduce("normalized_entropy"),
            "maxent/effective_rows": statistics.reduce("effective_rows"),
            "maxent/weight_std": math.sqrt(statistics.reduce("squared_deviation")),
            "maxent/active_group_frac": statistics.reduce("is_active", torch.sum) / max(1, self.n_groups),
        }
