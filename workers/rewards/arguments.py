"""The arguments that verl, TRL and EasyR1 pass to a reward function, built from our responses."""

import re
from collections.abc import Sequence
from typing import Any

from orarl.types import Messages, Turn
from orarl.workers.rewards.functions import Response

TOOL_CALL_TAG = re.compile(r"<\|?tool_call")


def verl_arguments(response: Response) -> dict[str, Any]:
    """Return the arguments of verl's `compute_score`."""
    record = response.record
    return {
        "data_source": record.fields.get("data_source", record.source),
        "solution_str": response.text,
        "ground_truth": record.answer,
        "extra_info": record.fields.get("extra_info") or {},
    }


def verl_batch_arguments(responses: Sequence[Response]) -> dict[str, Any]:
    """Return the arguments of verl's batched function: the same names in the plural, each with a list."""
    rows = [verl_arguments(response) for response in responses]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def easyr1_input(response: Response) -> dict[str, Any]:
    """Return one of EasyR1's `reward_inputs`, with the record's fields as well."""
    return {
        **response.record.fields,
        "response": response.text,
        "response_length": len(response.ids),
        "ground_truth": response.record.answer,
    }


def trl_arguments(responses: Sequence[Response]) -> dict[str, Any]:
    """Return the arguments of a TRL reward: the prompts, the completions and each column, all as lists."""
    records = [response.record for response in responses]
    arguments: dict[str, Any] = {
        "answer": [record.answer for record in records],
        "ground_truth": [record.answer for record in records],
    }
    columns = {column for record in records for column in record.fields}
    for column in columns - {"prompt"}:
        arguments[column] = [record.fields.get(column) for record in records]
    arguments["prompts"] = [_trl_prompt(response) for response in responses]
    arguments["completions"] = [_trl_completion(response) for response in responses]
    arguments["completion_ids"] = [list(response.ids) for response in responses]
    if responses[0].episode or "episodes" not in columns:
        arguments["episodes"] = [response.episode for response in responses]
    return arguments


def _trl_prompt(response: Response) -> str | Messages:
    problem = response.record.problem
    if response.episode and isinstance(problem, str):
        return [{"role": "user", "content": problem}]
    return problem


def _trl_completion(response: Response) -> str | Messages:
    """Return a response as TRL does: as text or messages like its prompt, and an episode as all its messages."""
    if response.episode is not None:
        return [message for turn in response.episode.turns for message in _turn_messages(turn)]
    if isinstance(response.record.problem, str):
        return response.text
    return [{"role": "assistant", "content": response.text}]


def _turn_messages(turn: Turn) -> Messages:
    """Return a turn's assistant message, followed by a tool message for each of its calls."""
    calls = [call for call in (turn, *turn.more) if call.result is not None]
    tool_calls = [
        {"type": "function", "function": {"name": call.tool, "arguments": call.arguments}}
        for call in calls
        if call.tool
    ]
    assistant: dict[str, Any] = {"role": "assistant", "content": turn.text}
    if tool_calls:
        tag = TOOL_CALL_TAG.search(turn.text)  # In a format without a tag, the whole turn is the call.
        assistant["content"] = turn.text[: tag.start()].strip() if tag else ""
        assistant["tool_calls"] = tool_calls
    results = [{"role": "tool", "name": call.tool, "content": call.result} for call in calls]
    return [assistant, *results]
