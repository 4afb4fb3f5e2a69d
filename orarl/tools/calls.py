"""A tool call, as the model writes it and as a row's teacher gives it. It is only ever read as JSON."""

import json
from typing import Any, NamedTuple

from orarl.data.columns import TEACHER_KEYS
from orarl.data.types import Record
from orarl.errors import InputError, brief

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def written(self) -> str:
        return OPEN + json.dumps(self._asdict(), ensure_ascii=False) + CLOSE


def first_call(turn: str) -> Call | ValueError | None:
    """A turn's first call; why that cannot be read; or None if the turn is final."""
    _, opened, rest = turn.partition(OPEN)
    body, closed, _ = rest.partition(CLOSE)
    if not opened:
        return None
    try:
        return _call(_loaded(body)) if closed else ValueError(f"the call does not end with {CLOSE}")
    except ValueError as error:
        return error


def teacher_calls(record: Record) -> list[Call] | None:
    value = next((record.fields[key] for key in TEACHER_KEYS if record.fields.get(key) is not None), None)
    if value is None:
        return None
    try:
        listed = _loaded(value)
        return [_call(item) for item in (listed if isinstance(listed, list) else [listed])]
    except ValueError as error:
        raise InputError(f"{record.where}: its tool_calls are {brief(value)}, but {error}.") from error


def _loaded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError("the call is not valid JSON") from error


def _call(value: Any) -> Call:
    value = value.get("function", value) if isinstance(value, dict) else None  # OpenAI's wrapper
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = _loaded(value.get("arguments", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError('a call must be {"name": ..., "arguments": {...}}')
