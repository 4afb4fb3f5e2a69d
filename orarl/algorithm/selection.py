"""OraRL's selection: keep each group's oracle, and the few policy rows that carry the most signal."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from orarl.algorithm.groups import require_columns, row_means, split_oracle
from orarl.batch import Metrics, take
from orarl.runtime.grouping import group_rows

if TYPE_CHECKING:
    from verl import DataProto


class _Choice(NamedTuple):
    """The policy rows that are kept of one group, by the rule that chose them."""

    by_quota: list[int]
    cross_sign: list[int]  # the strongest other rows, where one sign has too few for its quota
    zero: list[int]  # rows of zero advantage, where even those are too few

    @property
    def rows(self) -> list[int]:
        """All chosen rows."""
        return self.by_quota + self.cross_sign + self.zero


def keep_budget(n_rollouts: int, prune_ratio: float) -> int:
    """Return K, the number of rows that are kept per group, including the oracle."""
    if not 0 < prune_ratio < 1:
        raise ValueError(f"prune_ratio={prune_ratio} must lie strictly between 0 and 1.")
    if n_rollouts <= 1:
        raise ValueError(f"n_rollouts={n_rollouts} must be greater than 1.")
    # The ratio is read as the decimal that it prints as. In floats, 10 * (1 - 0.8) would round down to 1.
    keep_ratio = 1 - Fraction(str(prune_ratio))
    return max(1, math.floor(n_rollouts * keep_ratio))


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
    """Return the kept rows in their input order, with every column.

    docs/methods.md states the contract, including the order in which errors are raised.
    """
    rows_per_group = keep_budget(n_rollouts, prune_ratio)
    if world_size <= 0:
        raise ValueError(f"world_size={world_size} must be positive.")
    _check_quotas(positive_quota, negative_quota, rows_per_group)
    _check_columns(data, oracle_key)

    is_oracle = np.asarray(data.non_tensor_batch[oracle_key]).astype(bool)
    scores = row_means(data, "advantages").cpu().numpy()
    # Lists are much faster than arrays to index one item at a time.
    oracle_flags = is_oracle.tolist()
    score_list = scores.tolist()

    keep = is_oracle.copy()
    choices = []
    for uid, rows in group_rows(data.non_tensor_batch["uid"]).items():
        policy_rows, _ = split_oracle(uid, rows, oracle_flags)
        if len(policy_rows) != n_rollouts:
            raise ValueError(f"The group {uid!r} has {len(policy_rows)} policy rows, but n_rollouts={n_rollouts}.")
        choice = _choose_rows(policy_rows, score_list, positive_quota, negative_quota)
        if len(choice.rows) != rows_per_group - 1:
            raise RuntimeError(
                f"The group {uid!r} fills {len(choice.rows)} of {rows_per_group - 1} policy slots, "
                "because it has NaN advantages."
            )
        keep[choice.rows] = True
        choices.append(choice)
    n_kept = int(keep.sum())
    if n_kept % world_size:
        raise RuntimeError(f"The {n_kept} kept rows are not divisible by world_size={world_size}.")

    result = take(data, keep)
    result.meta_info["global_token_num"] = result.batch["attention_mask"].sum(1).long().tolist()
    return result, _selection_metrics(
        scores=scores, keep=keep, is_oracle=is_oracle, choices=choices, rows_per_group=rows_per_group
    )


def _check_quotas(positive_quota: int, negative_quota: int, rows_per_group: int) -> None:
    if positive_quota < 0 or negative_quota < 0:
        raise ValueError(f"positive_quota={positive_quota} and negative_quota={negative_quota} must not be negative.")
    if positive_quota + negative_quota + 1 != rows_per_group:
        raise ValueError(
            f"positive_quota={positive_quota} + negative_quota={negative_quota} + 1 oracle "
            f"must equal the {rows_per_group} rows kept per group."
        )


def _check_columns(data: DataProto, oracle_key: str) -> None:
    require_columns(data, tensors=("advantages", "response_mask", "attention_mask"), non_tensors=("uid", oracle_key))
    advantages_shape = tuple(data.batch["advantages"].shape)
    mask_shape = tuple(data.batch["response_mask"].shape)
    if advantages_shape != mask_shape:
        raise ValueError(f"advantages has shape {advantages_shape}, but response_mask has shape {mask_shape}.")
    n_uids = len(data.non_tensor_batch["uid"])
    n_flags = len(data.non_tensor_batch[oracle_key])
    if n_uids != len(data) or n_flags != len(data):
        raise ValueError(f"There are {n_uids} uid and {n_flags} {oracle_key} values for {len(data)} rows.")


def _choose_rows(rows: list[int], scores: list[float], positive_quota: int, negative_quota: int) -> _Choice:
    """Choose among one group's policy rows. A row whose score is NaN is never chosen."""
    nonzero = [row for row in rows if abs(scores[row]) > 0]
    ranked = sorted(nonzero, key=lambda row: -abs(scores[row]))  # the sort is stable, so ties go by row
    positive = [row for row in ranked if scores[row] > 0]
    negative = [row for row in ranked if scores[row] < 0]
    by_quota = positive[:positive_quota] + negative[:negative_quota]

    free_slots = positive_quota + negative_quota - len(by_quota)
    cross_sign = [row for row in ranked if row not in by_quota][:free_slots]
    free_slots -= len(cross_sign)
    zero = [row for row in rows if scores[row] == 0][:free_slots]
    return _Choice(by_quota, cross_sign, zero)


def _selection_metrics(
    *, scores: np.ndarray, keep: np.ndarray, is_oracle: np.ndarray, choices: list[_Choice], rows_per_group: int
) -> Metrics:
    n_rows = len(scores)
    n_kept = int(keep.sum())
    kept_policy_scores = scores[keep & ~is_oracle]
    metrics = {
        "groups": len(choices),
        "oracle_rows_forced": len(choices),
        "keep_per_group": rows_per_group,
        "kept_rows": n_kept,
        "dropped_rows": n_rows - n_kept,
        "effective_keep_ratio": n_kept / max(1, n_rows),
        "positive_policy_rows_kept": (kept_policy_scores > 0).sum(),
        "negative_policy_rows_kept": (kept_policy_scores < 0).sum(),
        "zero_policy_rows_kept": (kept_policy_scores == 0).sum(),
        "cross_sign_fallback_rows": sum(len(choice.cross_sign) for choice in choices),
        "zero_fallback_rows": sum(len(choice.zero) for choice in choices),
        "abs_advantage_kept_mean": np.abs(scores[keep]).sum() / max(1, n_kept),
    }
    if n_kept < n_rows:
        metrics["abs_advantage_dropped_mean"] = np.abs(scores[~keep]).mean()
    return {f"orarl/selection/{name}": float(value) for name, value in metrics.items()}
