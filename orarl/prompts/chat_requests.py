"""Read the body of an agent's chat-completions request, and refuse what the run cannot honour.

Sampling settings such as `temperature` are left unread: the run's apply, as its log-probs must be those of training.
"""

import base64
import binascii
from typing import Any, NamedTuple

from orarl.envs.chat_server import ApiError
from orarl.errors import InputError, brief
from orarl.prompts.messages import read_messages
from orarl.types import Messages

IMAGE_MARKER = "<image>"
# These would change what the response may be, and so the distribution that is trained. Each has its harmless values.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "functions": ([],),
}


class ChatRequest(NamedTuple):
    """What a call asks for."""

    messages: Messages  # Each content is one string, with a marker for each image.
    images: list[bytes]
    tools: list[dict[str, Any]]  # their JSON schemas
    stop: tuple[str, ...]
    max_tokens: int | None


def read_chat_request(body: dict[str, Any]) -> ChatRequest:
    """Return what the body asks for, or raise `ApiError`."""
    for name, harmless in UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise ApiError(f"{name}={brief(body[name])} is not supported in training. Leave it out.", param=name)
    items = body.get("messages")
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise ApiError("messages must be a list of messages.", param="messages")

    images: list[bytes] = []
    flat = [item | {"content": _flatten(item.get("content"), images)} for item in items]
    try:
        messages = read_messages("messages", flat)
    except InputError as error:
        raise ApiError(str(error), param="messages") from error
    if messages[-1]["role"] == "assistant":
        raise ApiError("The last message is the assistant's, and cannot be continued. End with another.", "messages")
    tools = [] if body.get("tool_choice") == "none" else _read_tools(body.get("tools") or [])
    return ChatRequest(messages, images, tools, _read_stop(body.get("stop")), _read_max_tokens(body))


def _flatten(content: Any, images: list[bytes]) -> str:
    """Return a message's content as text, and append its images to `images`."""
    if content is None or isinstance(content, str):
        return content or ""
    pieces = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "text", "text": str(text)}:
                pieces.append(text)
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                images.append(_read_data_url(url))
                pieces.append(IMAGE_MARKER)
            case _:
                raise ApiError(f"{brief(part)} is neither a text part nor an image_url part.", param="messages")
    return "".join(pieces)


def _read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.startswith("data:") or not header.endswith(";base64"):
        raise ApiError(f"The image {brief(url)} is not fetched. Send it as a base64 data: URL.", param="messages")
    try:
        return base64.b64decode(payload)
    except (binascii.Error, ValueError) as error:
        raise ApiError(f"An image is not valid base64: {error}.", param="messages") from error


def _read_tools(tools: Any) -> list[dict[str, Any]]:
    schemas = []
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"type": "function", "function": {"name": str()} as schema}:
                schemas.append(
                    schema | {"parameters": schema.get("parameters") or {"type": "object", "properties": {}}}
                )
            case _:
                raise ApiError(f"The tool {brief(tool)} is not a function with a name.", param="tools")
    return schemas


def _read_stop(stop: Any) -> tuple[str, ...]:
    strings = stop if isinstance(stop, list) else [] if stop is None else [stop]
    if not all(isinstance(string, str) and string for string in strings):
        raise ApiError("stop must be a string that is not empty, or a list of them.", param="stop")
    return tuple(strings)


def _read_max_tokens(body: dict[str, Any]) -> int | None:
    name = "max_completion_tokens" if body.get("max_completion_tokens") is not None else "max_tokens"
    limit = body.get(name)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ApiError(f"{name} must be a whole number from 1.", param=name)
    return limit
