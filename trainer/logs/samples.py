"""Record what happened to each row of a step, for `samples/`, the terminal and the rollout sidecar."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from orarl.algorithm.groups import row_means
from orarl.errors import brief, printable
from orarl.redaction import redact_message
from orarl.trainer.logs.trace import StageOutput
from orarl.types import Media

if TYPE_CHECKING:
    from verl import DataProto

MAXENT_COLUMNS = ("maxent_q", "maxent_weight", "maxent_factor")
SIDECAR_COLUMNS = (
    "step",
    "prompt_index",
    "completion_index",
    "group_size",
    "reward_rank_desc",
    "prompt",
    "completion",
    "reward_total",
    "advantage",
    "q_mass",
    "update_weight_raw",
    "update_mass_proxy",
)
# A long text is shown in the terminal by this many characters of its start and of its end.
SHOWN_HEAD = 100
SHOWN_TAIL = 200
SHOWN_LABEL = 200


def trace_groups(trace: Sequence[StageOutput]) -> list[dict[str, Any]]:
    """Return one entry for each group of a step, with every row that the group had at any stage.

    A row has the values of the last stage whose output held it. The stage after that one is the row's `dropped_by`.
    Take this trace, in which the group starts with the rows a and b:

        advantage: a b    selection: a    update: a

    Row b was last seen in the output of `advantage`, so `selection` dropped it. No stage follows the last output that
    holds row a, so it is `kept`.
    """
    groups: dict[str, dict[str, Any]] = {}
    rows: dict[tuple, dict[str, Any]] = {}
    for position, output in enumerate(trace):
        data = output.data
        columns = data.non_tensor_batch
        if data.batch is None or "sample" not in columns:
            continue  # There are no responses yet.
        values = _row_values(data)
        next_stage = _next_stage(trace, position)

        for index, sample in enumerate(columns["sample"].tolist()):
            uid = columns["uid"][index]
            if uid not in groups:
                groups[uid] = _new_group(data, index)
            turn = columns["turn"][index] if "turn" in columns else None
            key = (uid, sample, turn)
            if key not in rows:
                rows[key] = _new_row(data, index, sample)
                groups[uid]["rows"].append(rows[key])

            row = rows[key]
            if next_stage is not None and next_stage.selects_rows:
                row["advantage_at_selection"] = values["advantage"][index] if "advantage" in values else None
            for name, column in values.items():
                row[name] = column[index]
            row["response"] = columns["response_text"][index]
            row["kept"] = next_stage is None
            row["dropped_by"] = None if next_stage is None else next_stage.name
    return list(groups.values())


def _next_stage(trace: Sequence[StageOutput], position: int) -> StageOutput | None:
    """Return the stage that received this output: the next of its round, or else the one that ran the rounds."""
    current_round = trace[position].round
    for later in trace[position + 1 :]:
        if later.round in (current_round, 0):
            return later
    return None


def _new_group(data: DataProto, index: int) -> dict[str, Any]:
    columns = data.non_tensor_batch
    record = columns["example"][index].record
    return {
        "uid": columns["uid"][index],
        "row": record.where,
        "task": record.task,
        "media": [_describe_media(item) for item in columns["prompt"][index].media],
        "prompt": record.text,
        "answer": record.answer,
        "rows": [],
    }


def _new_row(data: DataProto, index: int, sample: int) -> dict[str, Any]:
    columns = data.non_tensor_batch
    row: dict[str, Any] = {"sample": sample, "oracle": bool(columns["is_oracle_row"][index])}
    if "episode" in columns and columns["episode"][index] is not None:
        row["episode"] = columns["episode"][index].as_json()
    return row


def _describe_media(item: Media) -> dict[str, Any]:
    """Return the item as JSON. Bytes from a data file are left out, and the report reads them from there again."""
    parts = item.source if isinstance(item.source, tuple) else (item.source,)
    description = asdict(item)
    if any(isinstance(part, bytes) for part in parts):
        description["source"] = None
    return description


def _row_values(data: DataProto) -> dict[str, list[float]]:
    """Return the numbers that the batch has for each row, under the names that `samples/` gives them."""
    values = {name: data.batch[name] for name in MAXENT_COLUMNS if name in data.batch}
    if "token_level_scores" in data.batch:
        values["reward"] = data.batch["token_level_scores"].sum(1)
    if "advantages" in data.batch:
        values["advantage"] = row_means(data, "advantages")
    return {name: column.tolist() for name, column in values.items()}


def describe_group(group: dict[str, Any]) -> str:
    """Return a group's prompt and its best and worst sample, as indented lines for the terminal."""
    rows = group["rows"]
    samples = [row for row in rows if not row["oracle"]]
    samples.sort(key=lambda row: row.get("reward", 0.0))
    shown_rows = {"best": samples[-1], "worst": samples[0]} if samples else {"taught": rows[0]}

    # `repr` keeps the control codes in a text from acting on the terminal.
    prompt = group["prompt"] + rows[0].get("episode", {}).get("opening", "")
    lines = [f"prompt: {_shorten(prompt)!r}"]
    if group["answer"] is not None:
        lines.append(f"label:  {brief(group['answer'], SHOWN_LABEL)}")
    for name, row in shown_rows.items():
        line = f"{name + ':':7} {_shorten(row['response'])!r}"
        if "reward" in row:
            line += f" (reward {row['reward']:.2f})"
        lines.append(line)
    return printable("\n".join(f"    {line}" for line in lines))


def _shorten(text: str) -> str:
    text = redact_message(text)  # A secret that was cut in two would no longer be recognised.
    if len(text) <= SHOWN_HEAD + SHOWN_TAIL:
        return text
    return f"{text[:SHOWN_HEAD]} ... {text[-SHOWN_TAIL:]}"


def sidecar_table(step: int, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the groups as one table with `SIDECAR_COLUMNS`, which has a line for each row."""
    lines = []
    for group_index, group in enumerate(groups):
        rows = group["rows"]
        best_first = sorted(range(len(rows)), key=lambda index: -rows[index].get("reward", -math.inf))
        update_masses = _update_masses(rows)
        for index, row in enumerate(rows):
            line = {
                "step": step,
                "prompt_index": group_index,
                "completion_index": index,
                "group_size": len(rows),
                "reward_rank_desc": best_first.index(index) + 1,
                "prompt": group["prompt"],
                "completion": row["response"],
                "reward_total": row.get("reward"),
                "advantage": row.get("advantage"),
                "q_mass": row["maxent_q"] if _has_maxent_weight(row) else None,
                "update_weight_raw": row.get("maxent_factor"),
                "update_mass_proxy": update_masses[index],
            }
            lines.append([line[column] for column in SIDECAR_COLUMNS])
    return {"columns": SIDECAR_COLUMNS, "data": lines}


def _has_maxent_weight(row: dict[str, Any]) -> bool:
    return row.get("maxent_weight", 0) > 0


def _update_masses(rows: Sequence[dict[str, Any]]) -> list[float | None]:
    """Return each row's share of its group's update: its MaxEnt weight, or else its share of the positive advantage."""
    if any("maxent_weight" in row for row in rows):
        return [row["maxent_weight"] if _has_maxent_weight(row) else None for row in rows]
    positive = [max(0.0, row.get("advantage", 0.0)) if row["kept"] else 0.0 for row in rows]
    total = sum(positive)
    return [advantage / total if total else None for advantage in positive]
