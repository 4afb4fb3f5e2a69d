"""Chat messages as people save them, made into those that templates take."""

import json
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, from_json
from orarl.types import Messages

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function"), "tool"),
}
CALL_ROLES = ("function_call", "tool_call")  # their content is a call, which belongs to the assistant's turn
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
LOSS_KEYS = ("weight", "loss", "train", "loss_mask", "loss_weight")
_TEXT_PARTS = ("text", "input_text", "output_text", None)


def unpacked(value: Any) -> Any:
    """A list or an object that was saved as JSON text. Any other value stays."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and isinstance(value[0], dict) and bool({"role", "from"} & {*value[0]})
    )


def read_messages(where: str, listed: list[Any]) -> Messages:
    """Return the messages with the usual roles, and with each call under its assistant turn's `tool_calls`."""
    # A table gives every message the keys of all others, and every call the arguments of all others, as nulls.
    from_table = all(isinstance(item, dict) and item.keys() == listed[0].keys() for item in listed)
    messages: Messages = []
    for item in listed:
        message = _message(where, item, from_table)
        if message["role"] in CALL_ROLES:
            message["role"] = "assistant"
            if messages and messages[-1]["role"] == "assistant":
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
                continue
        messages.append(message)
    return messages


def without_nulls(value: Any) -> Any:
    """Remove each key whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def thought_of(message: dict[str, Any]) -> str | None:
    return next((text for key in THOUGHT_KEYS if isinstance(text := message.get(key), str) and text.strip()), None)


def without_thought(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def carries_loss(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and all(message.get(key, 1) not in (0, "false") for key in LOSS_KEYS)


def _message(where: str, item: Any, from_table: bool) -> dict[str, Any]:
    message = _filled(item) if isinstance(item, dict) else {}
    if "from" in message and "role" not in message:  # ShareGPT
        message["role"], message["content"] = message.pop("from"), message.pop("value", message.get("content"))
    given_calls = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    if str(message.get("role")).lower() in CALL_ROLES and not given_calls:
        given_calls.append(message.pop("content", None))
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message["content"] = []
        for part in map(_filled, content):
            if part.get("type") == "tool_call" and "value" in part:  # LLaMA-Factory's, as is the next
                given_calls.append(part["value"])
            elif part.get("type") == "reasoning" and isinstance(part.get("value"), str):
                message["reasoning_content"] = message.get("reasoning_content", "") + part["value"]
            else:
                message["content"].append(_part(where, part))
    elif content is not None and not isinstance(content, str):
        raise _not_a_message(where, item)
    if from_table:
        given_calls = without_nulls(given_calls)
    if calls := [call for value in given_calls for call in _calls(where, value)]:
        message["tool_calls"] = calls
        message.setdefault("content", "")
    role = message.get("role")
    if not isinstance(role, str) or "content" not in message:
        raise _not_a_message(where, item)
    return message | {"role": ROLES.get(role.lower(), role.lower())}


def _not_a_message(where: str, item: Any) -> InputError:
    return InputError(f'{where}: {brief(item)} is not a message. Write {{"role": ..., "content": ...}}.')


def _filled(item: dict[str, Any]) -> dict[str, Any]:
    """A table gives every object all keys of its column, so a null counts as absent."""
    return {key: value for key, value in item.items() if value is not None}


def _part(where: str, part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") in ("image", "video"):
        return {key: value for key, value in part.items() if key != "text"}
    text = part.get("text", part.get("value"))
    if part.get("type") in _TEXT_PARTS and isinstance(text, str):
        return {"type": "text", "text": text}
    raise InputError(f'{where}: {brief(part)} is not a part that we read. Give it the type "text", "image" or "video".')


def _calls(where: str, value: Any) -> list[dict[str, Any]]:
    """With their arguments as objects, as templates want them."""
    try:
        listed = found if isinstance(found := from_json(value), list) else [found]
        calls = [{"type": "function", "function": as_call(item)._asdict()} for item in listed]
    except ValueError as error:
        raise InputError(f"{where}: a message's tool_calls are {brief(value)}, but {error}.") from error
    return [call | ({"id": item["id"]} if item.get("id") else {}) for call, item in zip(calls, listed, strict=True)]
