"""Convert chat messages, in the forms in which people save them, to the form that chat templates take."""

import json
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, from_json
from orarl.models.turns import THOUGHT_KEYS
from orarl.types import Messages

ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "tool_response": "tool",
    "function": "tool",
}
CALL_ROLES = ("function_call", "tool_call")  # The content of such a message is a call in the assistant's turn.
LOSS_KEYS = ("weight", "loss", "train", "loss_mask", "loss_weight")  # Any of them can switch off a turn's loss.
_TEXT_PART_TYPES = ("text", "input_text", "output_text", None)


def parse_saved_json(value: Any) -> Any:
    """Return the list or object that a string holds as JSON. Return any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def is_chat(value: Any) -> bool:
    """Say whether a value is a list that starts with a message, in OpenAI's form or in ShareGPT's."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return "role" in value[0] or "from" in value[0]


def is_assistant_turn(item: Any) -> bool:
    """Say whether a saved message, which has not been converted yet, is the assistant's."""
    if not isinstance(item, dict) or item.keys().isdisjoint(("content", "value", "tool_calls", *CALL_ROLES)):
        return False
    role = _standard_role(str(item.get("role") or item.get("from")))
    return role == "assistant" or role in CALL_ROLES


def read_messages(where: str, items: list[Any]) -> Messages:
    """Return the messages with the usual roles, and with each call under its assistant turn's `tool_calls`."""
    # A table gives every message the keys of all others, and every call the arguments of all others, as nulls.
    from_table = all(isinstance(item, dict) and item.keys() == items[0].keys() for item in items)
    messages: Messages = []
    for item in items:
        message = _read_message(where, item, from_table)
        if message["role"] not in CALL_ROLES:
            messages.append(message)
        elif messages and messages[-1]["role"] == "assistant":
            turn = messages[-1]
            turn["tool_calls"] = [*turn.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            messages.append(message | {"role": "assistant"})
    return messages


def thought_of(message: dict[str, Any]) -> str | None:
    """Return the reasoning that a message has beside its content, if it has any."""
    for key in THOUGHT_KEYS:
        thought = message.get(key)
        if isinstance(thought, str) and thought.strip():
            return thought
    return None


def without_thought(message: dict[str, Any]) -> dict[str, Any]:
    """Return the message without the reasoning that it has beside its content."""
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def carries_loss(message: dict[str, Any]) -> bool:
    """Say whether a message is an assistant turn that the data does not exclude from the loss."""
    return message["role"] == "assistant" and not any(message.get(key) in (0, "false") for key in LOSS_KEYS)


def _standard_role(role: str) -> str:
    return ROLE_ALIASES.get(role.lower(), role.lower())


def _read_message(where: str, item: Any, from_table: bool) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise _not_a_message(where, item)
    message = _drop_null_keys(item)
    if "from" in message and "role" not in message:  # ShareGPT
        message["role"] = message.pop("from")
        message["content"] = message.pop("value", message.get("content"))

    saved_calls = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    if str(message.get("role")).lower() in CALL_ROLES and not saved_calls:
        saved_calls.append(message.pop("content", None))

    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message["content"] = []
        for part in map(_drop_null_keys, content):
            # LLaMA-Factory saves calls and reasoning as parts of the content.
            if part.get("type") == "tool_call" and "value" in part:
                saved_calls.append(part["value"])
            elif part.get("type") == "reasoning" and isinstance(part.get("value"), str):
                message["reasoning_content"] = message.get("reasoning_content", "") + part["value"]
            else:
                message["content"].append(_read_part(where, part))
    elif content is not None and not isinstance(content, str):
        raise _not_a_message(where, item)

    calls = []
    for value in saved_calls:
        calls += _read_calls(where, _drop_nested_nulls(value) if from_table else value)
    if calls:
        message["tool_calls"] = calls
        message.setdefault("content", "")

    if not isinstance(message.get("role"), str) or "content" not in message:
        raise _not_a_message(where, item)
    message["role"] = _standard_role(message["role"])
    return message


def _not_a_message(where: str, item: Any) -> InputError:
    return InputError(f'{where}: {brief(item)} is not a message. Write {{"role": ..., "content": ...}}.')


def _drop_null_keys(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if value is not None}


def _drop_nested_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nested_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_drop_nested_nulls(item) for item in value]
    return value


def _read_part(where: str, part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") in ("image", "video"):
        return {key: value for key, value in part.items() if key != "text"}
    text = part.get("text", part.get("value"))
    if part.get("type") in _TEXT_PART_TYPES and isinstance(text, str):
        return {"type": "text", "text": text}
    raise InputError(f'{where}: {brief(part)} is not a part that we read. Give it the type "text", "image" or "video".')


def _read_calls(where: str, value: Any) -> list[dict[str, Any]]:
    """Read one saved call or a list of them. Their arguments become objects, as chat templates want them."""
    calls = []
    try:
        parsed = from_json(value)
        items = parsed if isinstance(parsed, list) else [parsed]
        for item in items:
            call = {"type": "function", "function": as_call(item)._asdict()}
            if item.get("id"):
                call["id"] = item["id"]
            calls.append(call)
    except ValueError as error:
        raise InputError(f"{where}: a message's tool_calls are {brief(value)}, but {error}.") from error
    return calls
