"""Chat messages as people save them, made into those that templates take."""

import json
from typing import Any

from orarl.calls import as_call, from_json
from orarl.errors import InputError, brief
from orarl.types import Messages

ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
LOSS_KEYS = ("weight", "loss", "train", "loss_mask")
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
    return [_message(where, item) for item in listed]


def thought_of(message: dict[str, Any]) -> str | None:
    return next((text for key in THOUGHT_KEYS if isinstance(text := message.get(key), str) and text.strip()), None)


def without_thought(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def carries_loss(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and all(message.get(key, 1) not in (0, "false") for key in LOSS_KEYS)


def _message(where: str, item: Any) -> dict[str, Any]:
    message = _filled(item) if isinstance(item, dict) else {}
    if "from" in message and "role" not in message:  # ShareGPT
        message["role"], message["content"] = message.pop("from"), message.pop("value", message.get("content"))
    if message.get("role") == "function_call":
        message |= {"role": "assistant", "content": "", "tool_calls": message.get("content")}
    if "tool_calls" in message and (calls := _calls(where, message.pop("tool_calls"))):
        message["tool_calls"] = calls
    content = message.setdefault("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message["content"] = [_part(where, _filled(part)) for part in content]
    elif not isinstance(content, str):
        message.clear()
    if not isinstance(role := message.get("role"), str):
        raise InputError(f'{where}: {brief(item)} is not a message. Write {{"role": ..., "content": ...}}.')
    return message | {"role": ROLES.get(role.lower(), role.lower())}


def _filled(item: dict[str, Any]) -> dict[str, Any]:
    """A table gives every object all keys of its column, so a null counts as absent."""
    return {key: value for key, value in item.items() if value is not None}


def _part(where: str, part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") in ("image", "video"):
        return {key: value for key, value in part.items() if key != "text"}
    if part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    raise InputError(f'{where}: {brief(part)} is not a part that we read. Give it the type "text", "image" or "video".')


def _calls(where: str, value: Any) -> list[dict[str, Any]]:
    """With their arguments as objects, as templates want them."""
    try:
        listed = found if isinstance(found := from_json(value), list) else [found]
        calls = [{"type": "function", "function": as_call(item)._asdict()} for item in listed]
    except ValueError as error:
        raise InputError(f"{where}: a message's tool_calls are {brief(value)}, but {error}.") from error
    return [call | ({"id": item["id"]} if item.get("id") else {}) for call, item in zip(calls, listed, strict=True)]
