"""Tool calls as JSON between tags, the form that a family has unless it says otherwise. They are never executed."""

import json
from typing import Any

from orarl.types import Call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CUT = " [cut]"  # ends a tool's output that was cut
INSTRUCTION = (
    f'To use a tool, write <think>...</think>{OPEN}{{"name": ..., "arguments": {{...}}}}{CLOSE}. '
    "Make one call per turn. A turn without a call is your final reply."
)


def write_call(call: Call) -> str:
    return OPEN + json.dumps(call._asdict(), ensure_ascii=False) + CLOSE


def first_call(turn: str) -> Call | ValueError | None:
    """A turn's first call; why that cannot be read; or None if the turn is final."""
    _, opened, rest = turn.partition(OPEN)
    body, closed, _ = rest.partition(CLOSE)
    if not opened:
        return None
    try:
        return as_call(from_json(body)) if closed else ValueError(f"the call does not end with {CLOSE}")
    except ValueError as error:
        return error


def from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError("the call is not valid JSON") from error


def as_call(value: Any) -> Call:
    value = value.get("function", value) if isinstance(value, dict) else None  # OpenAI's wrapper
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = from_json(value.get("arguments", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError('a call must be {"name": ..., "arguments": {...}}')
