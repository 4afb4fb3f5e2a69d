"""MaxEnt weights over the rows of a group, as a factor on advantages or as the target of the listwise loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.groups import Tally, blocks, group_rows, require, require_finite, row_means, row_rewards
from orarl.batch import Metrics, oracle_rows, take, with_columns

if TYPE_CHECKING:
    from verl import DataProto


def target_mass(utilities: Tensor, q_temperature: float = 1.0, q_epsilon: float = 1e-6) -> Tensor:  # [..., K]
    """q: the softmax of the utilities, with at least `q_epsilon` on every row."""
    size = utilities.shape[-1]
    if not q_temperature > 0:
        raise ValueError(f"q_temperature={q_temperature} must be positive")
    if not 0 <= q_epsilon * max(1, size) < 1:
        raise ValueError(f"q_epsilon={q_epsilon} must be at least 0 and below 1/{size}")
    require_finite(utilities, "utility")
    return (1 - size * q_epsilon) * (utilities.detach().double() / q_temperature).softmax(-1) + q_epsilon


@torch.no_grad()
def maxent_weights(
    q: Tensor,  # [K] or [G, K]
    ref_log_probs: Tensor | None = None,  # like q: each row's sum
    tokens: Tensor | None = None,  # like q: each row's loss tokens
    *,
    tau: float = 1.0,
    beta: float = 0.0,
    length_normalize_ref: bool = True,
    token_reweight: bool = False,
) -> Tensor:  # like q
    """w = softmax((log q + beta * reference) / tau). `q` is normalised first."""
    if not tau > 0:
        raise ValueError(f"tau={tau} must be positive")
    if not 0 <= beta < math.inf:
        raise ValueError(f"beta={beta} must be finite and not negative")
    if beta > 0 and ref_log_probs is None:
        raise ValueError(f"beta={beta} needs reference log-probs")
    if tokens is None and (token_reweight or (beta > 0 and length_normalize_ref)):
        raise ValueError("token_reweight and length_normalize_ref need token counts")
    for name, value in {"q": q, "ref_log_probs": ref_log_probs, "tokens": tokens}.items():
        if value is not None:
            if value.shape != q.shape:
                raise ValueError(f"{name} has shape {tuple(value.shape)}, but q has shape {tuple(q.shape)}")
            require_finite(value, name)
    q = q.double()
    if q.numel() == 0:
        return q
    if (q < 0).any() or (q.sum(-1) <= 0).any():
        raise ValueError("q must not be negative, and must have a positive sum")

    counts = torch.ones_like(q) if tokens is None else tokens.double().clamp(min=1)
    logits = (q / q.sum(-1, keepdim=True)).clamp(min=1e-12).log()
    if ref_log_probs is not None:
        logits = logits + beta * ref_log_probs / (counts if length_normalize_ref else 1)
    weights = (logits / tau).softmax(-1)
    return weights * counts / (weights * counts).sum(-1, keepdim=True) if token_reweight else weights


def weight_entropy(weights: Tensor) -> Tensor:  # [..., K] -> [...]
    return -(weights * weights.clamp(min=1e-12).log()).sum(-1)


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
    """Shift each group's advantage toward its better policy rows. Signs, their summed size and oracles are kept.

    `tau=inf` returns the batch as it is. `beta > 0` reads `ref_log_probs`.
    """
    if tau == math.inf:
        return with_columns(data), {}
    weigher = _Weigher(
        data,
        q_temperature,
        q_epsilon,
        tau,
        beta,
        length_normalize_ref=length_normalize_ref,
        token_reweight=token_reweight,
    )
    values = row_means(data, "advantages")
    require_finite(values, "advantage")
    factors = torch.ones_like(values)
    for rows in weigher.blocks:
        utilities = values[rows]  # [G, K]
        weights = weigher.weigh(rows, utilities)
        mass = (rows.shape[1] * weights * utilities.abs()).sum(1, keepdim=True)
        active = (utilities.amax(1) - utilities.amin(1) > 1e-6) & (mass[:, 0] > 1e-12)
        factors[rows[active]] = (utilities.abs().sum(1, keepdim=True) / mass * rows.shape[1] * weights)[active]
        weigher.record(weights, active)
        weigher.tally.add(factor=factors[rows[active]])

    advantages = data.batch["advantages"]
    scaled = advantages * factors.to(advantages.dtype)[:, None]
    extremes = {f"maxent/factor_{how}": weigher.tally.reduce("factor", how) for how in ("min", "max")}
    result = with_columns(data, advantages=scaled, maxent_factor=factors.float(), **weigher.columns())
    return result, weigher.metrics() | extremes


def compute_listwise_targets(
    data: DataProto,
    *,
    tau: float = 1.0,
    q_temperature: float = 1.0,
    beta: float = 0.0,
    q_epsilon: float = 1e-6,
    skip_zero_variance_groups: bool = False,
    **weighting: bool,
) -> tuple[DataProto, Metrics]:
    """Add `maxent_weight`, from the rewards, and keep only the rows that take part in the listwise loss."""
    weigher = _Weigher(data, q_temperature, q_epsilon, tau, beta, **weighting)
    rewards, keep = row_rewards(data), np.zeros(len(data), dtype=bool)
    for rows in weigher.blocks:
        weights = weigher.weigh(rows, rewards[rows])
        active = weigher.q[rows].amax(1) - weigher.q[rows].amin(1) > 1e-8
        weigher.record(weights, active)
        keep[(rows[active] if skip_zero_variance_groups else rows).numpy()] = True
    return take(with_columns(data, **weigher.columns()), keep), weigher.metrics()


class _Weigher:
    """The weights of a batch's policy rows that have loss tokens, block by block, and their metrics."""

    def __init__(
        self, data: DataProto, q_temperature: float, q_epsilon: float, tau: float, beta: float, **weighting: bool
    ) -> None:
        require(data, ("response_mask",), ("uid",))
        mask = data.batch["response_mask"].bool()
        self.tokens = mask.count_nonzero(1)
        self.reference = None
        if beta > 0 and "ref_log_probs" in data.batch:
            self.reference = row_means(data, "ref_log_probs") * self.tokens
        taking_part = ~oracle_rows(data) & (self.tokens > 0).numpy()
        self.blocks = blocks(group_rows(data.non_tensor_batch["uid"], taking_part).values())
        self.groups = len(set(data.non_tensor_batch["uid"]))
        self.q_settings = q_temperature, q_epsilon
        self.settings: dict[str, Any] = {"tau": tau, "beta": beta, **weighting}
        self.q, self.weights = torch.zeros(2, len(data), dtype=torch.float64)
        self.tally = Tally()
        self.weigh(torch.zeros(0, 1, dtype=torch.long), torch.zeros(0, 1))  # bad settings fail with no group too

    def weigh(self, rows: Tensor, utilities: Tensor) -> Tensor:  # [G, K]
        self.q[rows] = target_mass(utilities, *self.q_settings)
        reference = None if self.reference is None else self.reference[rows]
        self.weights[rows] = maxent_weights(self.q[rows], reference, self.tokens[rows], **self.settings)
        return self.weights[rows]

    def record(self, weights: Tensor, active: Tensor) -> None:
        weights, size = weights[active], weights.shape[1]
        entropy = weight_entropy(weights)
        self.tally.add(entropy=entropy, norm=entropy / math.log(size), rows=entropy.exp(), active=active)
        self.tally.add(variance=(weights - 1 / size).square())

    def columns(self) -> dict[str, Tensor]:
        return {"maxent_q": self.q.float(), "maxent_weight": self.weights.float()}

    def metrics(self) -> Metrics:
        return {
            "maxent/tau": float(self.settings["tau"]),
            "maxent/beta": float(self.settings["beta"]),
            "maxent/weight_entropy": self.tally.reduce("entropy"),
            "maxent/weight_entropy_min": self.tally.reduce("entropy", "min"),
            "maxent/weight_entropy_max": self.tally.reduce("entropy", "max"),
            "maxent/weight_entropy_norm": self.tally.reduce("norm"),
            "maxent/effective_rows": self.tally.reduce("rows"),
            "maxent/weight_std": math.sqrt(self.tally.reduce("variance")),
            "maxent/active_group_frac": self.tally.reduce("active", "sum") / max(1, self.groups),
        }
