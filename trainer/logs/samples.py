"""What happened to each row of a step, for `samples/` and the rollout sidecar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from orarl.algorithm.groups import row_means
from orarl.errors import brief, printable
from orarl.runtime.redaction import redact_message
from orarl.types import Source

if TYPE_CHECKING:
    from verl import DataProto

SIDECAR_COLUMNS = (
    *("step", "prompt_index", "completion_index", "group_size", "reward_rank_desc", "prompt", "completion"),
    *("reward_total", "advantage", "q_mass", "update_weight_raw", "update_mass_proxy"),
)


def trace_groups(trace: Sequence[tuple[str, DataProto]]) -> list[dict[str, Any]]:
    """One entry per group. A row has its values from the last stage that held it, and the stage that dropped it."""
    groups: dict[str, dict[str, Any]] = {}
    rows: dict[tuple, dict[str, Any]] = {}
    for index, (_, data) in enumerate(trace):
        if data.batch is None or "sample" not in data.non_tensor_batch:
            continue
        columns, values = data.non_tensor_batch, _row_values(data)
        following = trace[index + 1][0] if index + 1 < len(trace) else None
        for row, (uid, sample) in enumerate(zip(columns["uid"], columns["sample"].tolist(), strict=True)):
            if uid not in groups:
                record, media = columns["example"][row].record, columns["prompt"][row].media
                groups[uid] = {
                    "uid": uid,
                    "row": record.where,
                    "task": record.task,
                    "media": [asdict(item) | {"source": _on_disk(item.source)} for item in media],
                    "prompt": record.text,
                    "answer": record.answer,
                    "rows": [],
                }
            key = uid, sample, columns["turn"][row] if "turn" in columns else None
            if key not in rows:
                rows[key] = {"sample": sample, "oracle": bool(columns["is_oracle_row"][row])}
                if "episode" in columns and columns["episode"][row] is not None:
                    rows[key]["episode"] = columns["episode"][row].as_json()
                groups[uid]["rows"].append(rows[key])
            # A stage after which the next is a new rollout ended a round of a refill.
            dropped_by = "refill" if following == trace[0][0] else following
            if following == "selection":
                rows[key]["advantage_at_selection"] = values["advantage"][row] if "advantage" in values else None
            rows[key] |= {name: column[row] for name, column in values.items()}
            rows[key] |= {
                "response": columns["response_text"][row],
                "kept": following is None,
                "dropped_by": dropped_by,
            }
    return list(groups.values())


def glimpse(group: dict[str, Any]) -> str:
    """A group's best and worst sample. `repr` keeps a reply's control codes inert."""
    sampled = sorted((row for row in group["rows"] if not row["oracle"]), key=lambda row: row.get("reward", 0.0))
    shown = {"best": sampled[-1], "worst": sampled[0]} if sampled else {"taught": group["rows"][0]}
    prompt = group["prompt"] + group["rows"][0].get("episode", {}).get("opening", "")
    lines = [f"prompt: {_ends(prompt)!r}", *[f"label:  {brief(group['answer'], 200)}"] * (group["answer"] is not None)]
    for name, row in shown.items():
        reward = f" (reward {row['reward']:.2f})" if "reward" in row else ""
        lines.append(f"{name + ':':7} {_ends(row['response'])!r}{reward}")
    return printable("\n".join(f"    {line}" for line in lines))


def _ends(text: str) -> str:
    text = redact_message(text)  # before a key could be cut in two
    return text if len(text) <= 300 else f"{text[:100]} ... {text[-200:]}"


def _on_disk(source: Source) -> Source | None:
    """None for media that a data file holds as bytes."""
    return (
        None if any(isinstance(part, bytes) for part in (source if isinstance(source, tuple) else [source])) else source
    )


def _row_values(data: DataProto) -> dict[str, list[float]]:
    values = {name: data.batch[name] for name in ("maxent_q", "maxent_weight", "maxent_factor") if name in data.batch}
    if "token_level_scores" in data.batch:
        values["reward"] = data.batch["token_level_scores"].sum(1)
    if "advantages" in data.batch:
        values["advantage"] = row_means(data, "advantages")
    return {name: column.tolist() for name, column in values.items()}


def sidecar_table(step: int, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    data = []
    for number, group in enumerate(groups):
        rows = group["rows"]
        ranking = sorted(range(len(rows)), key=lambda index: -rows[index].get("reward", float("-inf")))
        positive = [max(0.0, row.get("advantage", 0.0)) * row["kept"] for row in rows]
        for index, row in enumerate(rows):
            weighted = row.get("maxent_weight", 0) > 0
            share = positive[index] / sum(positive) if sum(positive) else None
            mass = row["maxent_weight"] if weighted else None if any("maxent_weight" in r for r in rows) else share
            data.append(
                [step, number, index, len(rows), ranking.index(index) + 1, group["prompt"], row["response"]]
                + [row.get("reward"), row.get("advantage"), row["maxent_q"] if weighted else None]
                + [row.get("maxent_factor"), mass]
            )
    return {"columns": SIDECAR_COLUMNS, "data": data}
