"""Give each further context of an agent's episode a row, just before the update.

Until then an episode is one row, so baselines, filters and selection count episodes however many calls they make.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from orarl.algorithm.groups import broadcast_to_tokens, row_means, row_rewards
from orarl.batch import columns_of, is_per_token, join, on_last_token, take, with_columns, with_rows

if TYPE_CHECKING:
    from verl import DataProto

LOG_PROB_COLUMNS = ("old_log_probs", "old_top_p_log_probs", "ref_log_probs", "entropy")  # made again on demand


def add_further_rows(data: DataProto) -> DataProto:
    """Append the rows in the column `further_rows`. Each has the group, the reward and the advantage of its episode."""
    by_episode = data.non_tensor_batch.get("further_rows", ())
    parents = [index for index, rows in enumerate(by_episode) for _ in rows or ()]
    if not parents:
        return data
    rows = [row for episode_rows in by_episode for row in episode_rows or ()]
    data = _keep_columns(data, [name for name in columns_of(data) if name not in (*LOG_PROB_COLUMNS, "further_rows")])
    episodes = take(data, parents)

    mask = episodes.batch["response_mask"]
    per_episode = [name for name, column in columns_of(episodes).items() if not is_per_token(column, mask)]
    further = with_rows(
        _keep_columns(episodes, per_episode),
        prompt=[row.prompt for row in rows],
        responses=[row.ids for row in rows],
        attention_mask=[[1] * len(row.ids) for row in rows],
        response_mask=[row.mask for row in rows],
        response_media=[row.media for row in rows],
    )
    if "rollout_log_probs" in episodes.batch:
        further = with_rows(further, rollout_log_probs=[row.log_probs for row in rows])
    for name in ("token_level_scores", "token_level_rewards"):
        if name in episodes.batch:
            further = with_columns(further, **{name: on_last_token(further, row_rewards(episodes, name))})
    if "advantages" in episodes.batch:
        further = with_columns(further, advantages=broadcast_to_tokens(further, row_means(episodes, "advantages")))
    return join([data, further])


def _keep_columns(data: DataProto, names: list[str]) -> DataProto:
    columns = columns_of(data)
    return type(data).from_single_dict({name: columns[name] for name in names}, meta_info=dict(data.meta_info))
