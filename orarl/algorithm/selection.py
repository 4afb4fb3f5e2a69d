"""OraRL's selection: keep each group's oracle and the few policy rows that carry the most signal."""

from __future__ import annotations

import math
from collections import Counter
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from orarl.algorithm.groups import group_rows, require, row_means, split_oracle
from orarl.batch import Metrics, take

if TYPE_CHECKING:
    from verl import DataProto


def keep_budget(n_rollouts: int, prune_ratio: float) -> int:
    """K, the rows kept per group, oracle included. The ratio is read as the decimal it prints as, so 10 at 0.8 is 2."""
    if not 0 < prune_ratio < 1:
        raise ValueError(f"prune_ratio={prune_ratio} must lie strictly between 0 and 1")
    if n_rollouts <= 1:
        raise ValueError(f"n_rollouts={n_rollouts} must be greater than 1")
    return max(1, math.floor(n_rollouts * (1 - Fraction(str(prune_ratio)))))


def select_orarl_rollouts(
    data: DataProto,
    *,
    n_rollouts: int,
    prune_ratio: float,
    world_size: int,
    positive_quota: int,
    negative_quota: int,
    oracle_key: str = "is_oracle_row",
) -> tuple[DataProto, Metrics]:
    """The kept rows in their input order, with every column. docs/methods.md states the contract."""
    budget = keep_budget(n_rollouts, prune_ratio)
    if world_size <= 0:
        raise ValueError(f"world_size={world_size} must be positive")
    if positive_quota < 0 or negative_quota < 0:
        raise ValueError(f"positive_quota={positive_quota} and negative_quota={negative_quota} must not be negative")
    if positive_quota + negative_quota + 1 != budget:
        raise ValueError(
            f"positive_quota={positive_quota} + negative_quota={negative_quota} + 1 oracle "
            f"must equal the {budget} rows kept per group"
        )
    require(data, ("advantages", "response_mask", "attention_mask"), ("uid", oracle_key))
    shapes = tuple(data.batch["advantages"].shape), tuple(data.batch["response_mask"].shape)
    if shapes[0] != shapes[1]:
        raise ValueError(f"advantages has shape {shapes[0]}, but response_mask has shape {shapes[1]}")
    uids, is_oracle = data.non_tensor_batch["uid"], np.asarray(data.non_tensor_batch[oracle_key]).astype(bool)
    if len(uids) != len(data) or len(is_oracle) != len(data):
        raise ValueError(f"there are {len(uids)} uid and {len(is_oracle)} {oracle_key} values for {len(data)} rows")

    scores = row_means(data, "advantages").cpu().numpy()
    score_list, flags, groups = scores.tolist(), is_oracle.tolist(), group_rows(uids)
    keep = is_oracle.copy()
    fallbacks: Counter[str] = Counter()
    for uid, rows in groups.items():
        policy, _ = split_oracle(uid, rows, flags)
        if len(policy) != n_rollouts:
            raise ValueError(f"group {uid!r} has {len(policy)} policy rows, but n_rollouts={n_rollouts}")
        by_quota, cross_sign, zeros = _choose(policy, score_list, positive_quota, negative_quota)
        chosen = by_quota + cross_sign + zeros
        if len(chosen) != budget - 1:
            raise RuntimeError(f"group {uid!r} fills {len(chosen)} of {budget - 1} policy slots: it has NaN advantages")
        keep[chosen] = True
        fallbacks.update(cross_sign=len(cross_sign), zero=len(zeros))
    kept = int(keep.sum())
    if kept % world_size:
        raise RuntimeError(f"the {kept} kept rows are not divisible by world_size={world_size}")

    result = take(data, keep)
    result.meta_info["global_token_num"] = result.batch["attention_mask"].sum(1).long().tolist()
    policy_scores = scores[keep & ~is_oracle]
    metrics = {
        "groups": len(groups),
        "oracle_rows_forced": len(groups),
        "keep_per_group": budget,
        "kept_rows": kept,
        "dropped_rows": len(data) - kept,
        "effective_keep_ratio": kept / max(1, len(data)),
        "positive_policy_rows_kept": (policy_scores > 0).sum(),
        "negative_policy_rows_kept": (policy_scores < 0).sum(),
        "zero_policy_rows_kept": (policy_scores == 0).sum(),
        "cross_sign_fallback_rows": fallbacks["cross_sign"],
        "zero_fallback_rows": fallbacks["zero"],
        "abs_advantage_kept_mean": np.abs(scores[keep]).sum() / max(1, kept),
    }
    if kept < len(data):
        metrics["abs_advantage_dropped_mean"] = np.abs(scores[~keep]).mean()
    return result, {f"orarl/selection/{name}": float(value) for name, value in metrics.items()}


def _choose(
    rows: list[int], scores: list[float], positive_quota: int, negative_quota: int
) -> tuple[list[int], list[int], list[int]]:
    """The rows taken by quota, by cross-sign fallback and by zero fallback."""
    ranked = sorted((row for row in rows if abs(scores[row]) > 0), key=lambda row: -abs(scores[row]))  # stable
    by_quota = [row for row in ranked if scores[row] > 0][:positive_quota]
    by_quota += [row for row in ranked if scores[row] < 0][:negative_quota]
    free = positive_quota + negative_quota - len(by_quota)
    cross_sign = [row for row in ranked if row not in by_quota][:free]
    return by_quota, cross_sign, [row for row in rows if scores[row] == 0][: free - len(cross_sign)]
