"""Every `DataProto` column, declared once, and the few operations that build batches.

Shapes throughout the code: B rows, G groups, K rows per group, R response length, T packed tokens, H hidden size,
V vocabulary. Tensors cover the response only; each row points at its `Prompt`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from verl import DataProto

Metrics = dict[str, float]


class Column(NamedTuple):
    """What a column holds, and which stage makes it."""

    dtype: Any  # a torch dtype: a tensor in `batch`; otherwise an array in `non_tensor_batch`
    shape: str
    producer: str
    meaning: str


COLUMNS = {
    "uid": Column(object, "B", "draw", "the group: one draw of one example"),
    "example": Column(object, "B", "draw", "the shared Example; it stays on the controller"),
    "prompt": Column(object, "B", "draw", "the shared Prompt"),
    "ground_truth": Column(object, "B", "draw", "the record's answer, as written"),
    "draw": Column(np.int64, "B", "draw", "the group's number within its step"),
    "rank": Column(np.int64, "B", "draw", "the worker that samples the group, and keeps its media"),
    "sample": Column(np.int64, "B", "rollout, oracle", "the row's number within its group; -1 for the oracle"),
    "is_oracle_row": Column(np.bool_, "B", "rollout, oracle", "the row holds the label, not a sample"),
    "truncated": Column(np.bool_, "B", "rollout, oracle", "sampling stopped at the token limit"),
    "response_text": Column(object, "B", "rollout, oracle", "the decoded response; of an episode, its last turn"),
    "episode": Column(object, "B", "rollout, oracle", "the turns, where the prompt offers tools; else None"),
    "response_media": Column(object, "B", "rollout, oracle", "the media that feature tokens in a response stand for"),
    "further_rows": Column(
        object, "B", "rollout, oracle", "the other contexts of an agent's episode, until the update"
    ),
    "responses": Column(torch.int64, "B R", "rollout, oracle", "token ids, padded on the right"),
    "attention_mask": Column(torch.int64, "B R", "rollout, oracle", "1 on real tokens"),
    "response_mask": Column(torch.int64, "B R", "rollout, oracle", "1 on the real tokens that carry loss"),
    "forced_mask": Column(torch.int64, "B R", "forced_answer", "1 on loss tokens that were put in, not sampled"),
    "rollout_log_probs": Column(torch.float32, "B R", "rollout", "the engine's, after temperature and top-p"),
    "token_level_scores": Column(torch.float32, "B R", "reward", "the raw reward, on the last real token"),
    "token_level_rewards": Column(torch.float32, "B R", "reward", "the reward with penalties and bonuses"),
    "old_log_probs": Column(torch.float32, "B R", "on demand", "the actor's before the update, after temperature"),
    "old_top_p_log_probs": Column(torch.float32, "B R", "on demand", "the same after top-p, as the engine has them"),
    "entropy": Column(torch.float32, "B R", "on demand", "the actor's exact token entropy"),
    "ref_log_probs": Column(torch.float32, "B R", "on demand", "the reference policy's, after temperature"),
    "teacher_log_probs": Column(torch.float32, "B R", "teacher", "the teacher's, after temperature"),
    "teacher_mask": Column(torch.int64, "B R", "teacher", "1 on the tokens that the teacher has scored"),
    "advantages": Column(torch.float32, "B R", "advantage", "the row's advantage on each loss token"),
    "returns": Column(torch.float32, "B R", "advantage", "a copy of the estimator's advantages, as verl has it"),
    "orarl_policy_std": Column(torch.float64, "B", "advantage", "std of the group's raw policy rewards"),
    "orarl_policy_rms": Column(torch.float64, "B", "advantage", "rms of the group's policy advantages"),
    "maxent_q": Column(torch.float32, "B", "maxent, listwise", "the row's target mass q"),
    "maxent_weight": Column(torch.float32, "B", "maxent, listwise", "the row's weight w"),
    "maxent_factor": Column(torch.float32, "B", "maxent, xdr, seed", "what the advantage was multiplied by"),
    "run_id": Column(object, "B", "a user's rollout", "the episode of a row that is one turn"),
    "turn": Column(np.int64, "B", "a user's rollout", "the turn of a row that is one turn"),
}


def objects(values: Iterable[Any]) -> np.ndarray:
    """Return a 1-D object array, even when the values are lists of equal length."""
    return np.fromiter(values, dtype=object)


def pad(rows: Sequence[Any], dtype: torch.dtype) -> Tensor:  # [B, R]
    """Pad rows of any length on the right with zeros."""
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row, dtype=dtype) for row in rows], batch_first=True)


def make_batch(meta_info: Mapping[str, Any] | None = None, **values: Sequence[Any]) -> DataProto:
    """Return a batch of declared columns, each given as one Python value per row."""
    from verl import DataProto  # this takes seconds and brings Ray, so not before it is needed

    return with_rows(DataProto(meta_info=dict(meta_info or {})), **values)


def with_rows(data: DataProto, **values: Sequence[Any]) -> DataProto:
    """Do `with_columns` for declared columns, each given as one Python value per row."""
    return with_columns(data, **{name: _as_column(COLUMNS[name], rows) for name, rows in values.items()})


def _as_column(column: Column, rows: Sequence[Any]) -> Tensor | np.ndarray:
    if column.dtype is object:
        return objects(rows)
    if not isinstance(column.dtype, torch.dtype):
        return np.asarray(rows, dtype=column.dtype)
    if column.shape == "B R":
        return pad(rows, column.dtype)
    return torch.as_tensor(rows, dtype=column.dtype)


def with_columns(data: DataProto, **columns: Tensor | np.ndarray) -> DataProto:
    """Return a new batch with `columns` added or replaced. It shares the others with `data`, which is not changed."""
    merged = columns_of(data) | columns
    return type(data).from_single_dict(merged, meta_info=dict(data.meta_info))


def with_meta(data: DataProto, **meta_info: Any) -> DataProto:
    """Return a new batch with these entries added to its `meta_info`."""
    result = with_columns(data)
    result.meta_info.update(meta_info)
    return result


def columns_of(data: DataProto) -> dict[str, Any]:
    """Return all columns by name, tensors and others."""
    tensors = {} if data.batch is None else dict(data.batch.items())
    return tensors | data.non_tensor_batch


def take(data: DataProto, rows: np.ndarray | Sequence[int]) -> DataProto:
    """Return the given rows, by index or boolean mask, with a copy of the `meta_info`."""
    index = np.asarray(rows)
    if index.dtype == bool:
        index = np.flatnonzero(index)
    result = data.select_idxs(index.astype(np.int64))
    result.meta_info = dict(data.meta_info)
    return result


def join(parts: Sequence[DataProto]) -> DataProto:
    """Concatenate batches. Token columns are padded to one width, and a column that a part lacks is 0 or None."""
    tables = [columns_of(part) for part in parts]
    names = dict.fromkeys(name for table in tables for name in table)
    joined = {}
    for name in names:
        joined[name] = _empty_column(name, tables, rows=sum(map(len, parts)))
        start = 0
        for part, table in zip(parts, tables, strict=True):
            if name in table:
                rows = slice(start, start + len(part))
                other_axes = [slice(size) for size in table[name].shape[1:]]
                joined[name][(rows, *other_axes)] = table[name]
            start += len(part)
    return type(parts[0]).from_single_dict(joined, meta_info=dict(parts[0].meta_info))


def _empty_column(name: str, tables: Sequence[Mapping[str, Any]], rows: int) -> Any:
    """Return a column of zeros, or of None, that is large enough for the column `name` of any table."""
    having = [table for table in tables if name in table]
    shape = np.max([table[name].shape for table in having], axis=0).tolist()
    shape[0] = rows
    if all(is_per_token(table[name], table["response_mask"]) for table in having):
        shape[1] = max(table["response_mask"].shape[1] for table in tables)
    like = having[-1][name]
    if isinstance(like, Tensor):
        return like.new_zeros(shape)
    if like.dtype == object:
        return np.full(shape, None)
    return np.zeros(shape, like.dtype)


def is_per_token(column: Tensor | np.ndarray, mask: Tensor) -> bool:
    """Tell whether a column has a value, or several, for each position of a response."""
    return tuple(column.shape[:2]) == tuple(mask.shape)


def oracle_rows(data: DataProto) -> np.ndarray:  # [B] bool
    """Mark the rows that are oracles. A batch without that column has none."""
    return np.asarray(data.non_tensor_batch.get("is_oracle_row", np.zeros(len(data)))).astype(bool)


def sampled_tokens(data: DataProto) -> Tensor:  # [B, R] bool
    """Mark the loss tokens that the engine drew: neither those of oracles, nor forced ones."""
    is_sample = torch.from_numpy(~oracle_rows(data))
    sampled = data.batch["response_mask"].bool() & is_sample[:, None]
    if "forced_mask" in data.batch:
        sampled &= ~data.batch["forced_mask"].bool()
    return sampled


def token_lists(data: DataProto) -> list[list[int]]:
    """Return each row's response tokens, without padding."""
    lengths = data.batch["attention_mask"].sum(1).tolist()
    return [row[:length] for row, length in zip(data.batch["responses"].tolist(), lengths, strict=True)]


def on_last_token(data: DataProto, values: Tensor) -> Tensor:  # [B] -> [B, R]
    """Put each row's value on its last real token, with zeros elsewhere."""
    mask = data.batch["attention_mask"]
    last = (mask.sum(1, keepdim=True) - 1).clamp(min=0)
    return torch.zeros(mask.shape).scatter(1, last, values.float()[:, None])
