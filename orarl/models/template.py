"""Run a model's chat template, and find out by probing what it takes: a system turn, tools, calls, content parts."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from orarl.models.fast_render import FastRenderer
from orarl.models.tool_calls import as_call
from orarl.types import Call, Messages

MEDIA_MARKERS = ("<image>", "<video>")  # They say where a prompt places its media.
SYSTEM_ROLES = ("system", "developer")
CALL_ID_LENGTH = 9  # Mistral's templates insist on this.

# A probe is a made-up conversation. These texts are put into it, and then sought in what the template makes of it.
PROBE_QUESTION = "a-question-goes-here"
PROBE_TEXT = "a-probe-goes-here"
QUESTION_MESSAGE = {"role": "user", "content": PROBE_QUESTION}

_MEDIA_MARKER = re.compile(f"({'|'.join(MEDIA_MARKERS)})")
_STRFTIME_LETTERS = "aAbBcCdDeFGhHIjmMprRSTuUVwWxXyYzZ"


class ChatTemplate:
    """Renders messages whose content is text. A role that the template lacks is written as one that it has."""

    def __init__(
        self,
        tokenizer: Any,
        write_call: Callable[[Call], str],
        template_kwargs: Mapping[str, Any],
        date: str | None = None,
        wants_parts: bool = False,
    ) -> None:
        """`tokenizer` may be a processor, which `wants_parts`: content as a list. `date` stands for today."""
        self.tokenizer = tokenizer
        self.write_call = write_call
        self.template_kwargs = dict(template_kwargs)
        self.source = str(tokenizer.chat_template or "")
        self.tells_date = "strftime_now" in self.source
        self.date_macro = _fixed_date_macro(date) if date and self.tells_date else ""

        self.wants_parts = wants_parts
        if not wants_parts and PROBE_QUESTION not in self.probe([QUESTION_MESSAGE]):
            self.wants_parts = True  # The template drops content that is a plain string.

    def render(
        self, messages: Messages, media: Sequence[str] = (), add_generation_prompt: bool = True, **template_kwargs: Any
    ) -> str:
        """Return the template's text. `media` has the kind of each of the prompt's files, "image" or "video"."""
        if add_generation_prompt and not media and not template_kwargs:
            text = self.fast_renderer.render(messages)
            if text is not None:
                return text
        return self._apply(self.adapt_roles(messages), media, add_generation_prompt, template_kwargs)

    def probe(self, messages: Messages, add_generation_prompt: bool = True, **template_kwargs: Any) -> str:
        """Return the template's text for exactly these messages, or "" if it refuses them."""
        try:
            return self._apply(messages, (), add_generation_prompt, template_kwargs)
        except Exception:  # Jinja's errors, and those of the operations that a template applies to a message
            return ""

    def adapt_roles(self, messages: Messages) -> Messages:
        """Give each message a role that the template writes."""
        if _has_role(messages, "developer") and not self.takes_developer:
            messages = _replace_role(messages, "developer", "system")
        has_calls = _has_role(messages, "tool") or any(message.get("tool_calls") for message in messages)
        if has_calls and not self.takes_calls:
            messages = _merge_adjacent([self._calls_as_text(message) for message in messages], "user")
        if _has_role(messages, "system") and not self.takes_system:
            messages = _replace_role(messages, "system", "user")
        return messages

    @cached_property
    def fast_renderer(self) -> FastRenderer:
        """The shortcut for prompts of one turn."""
        return FastRenderer(self._select_source(tools=None), lambda messages: self.probe(self.adapt_roles(messages)))

    @cached_property
    def takes_system(self) -> bool:
        """Whether the template writes a system message."""
        return self._writes_opening_role("system")

    @cached_property
    def takes_developer(self) -> bool:
        """Whether the template knows the role `developer`. One that prints any role's name does not know it."""
        return "developer" in self.source and self._writes_opening_role("developer")

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template writes the schemas of tools."""
        schema = {"name": PROBE_TEXT, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return PROBE_TEXT in self.probe([QUESTION_MESSAGE], tools=[{"type": "function", "function": schema}])

    @cached_property
    def takes_calls(self) -> bool:
        """Whether the template writes an assistant message's `tool_calls`."""
        messages = [QUESTION_MESSAGE, tool_call_message([Call(PROBE_TEXT, {})])]
        return PROBE_TEXT in self.probe(messages, add_generation_prompt=False)

    def _writes_opening_role(self, role: str) -> bool:
        return PROBE_TEXT in self.probe([{"role": role, "content": PROBE_TEXT}, QUESTION_MESSAGE])

    def _apply(
        self, messages: Messages, media: Sequence[str], add_generation_prompt: bool, template_kwargs: Mapping[str, Any]
    ) -> str:
        if self.wants_parts:
            messages = _content_as_parts(messages, media)
        all_kwargs = {**self.template_kwargs, **template_kwargs}
        kwargs = {name: value for name, value in all_kwargs.items() if name in self.source}
        if self.date_macro:
            kwargs["chat_template"] = self.date_macro + self._select_source(kwargs.get("tools"))
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **kwargs
        )

    def _select_source(self, tools: Any) -> str:
        """Return the Jinja text that transformers would pick, since a tokenizer may have a second one for tools."""
        templates = self.tokenizer.chat_template
        if not isinstance(templates, dict):
            return templates or ""
        if tools and "tool_use" in templates:
            return templates["tool_use"]
        return templates["default"]

    def _calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """Write a message's calls into its content, and a tool's result as a user's message."""
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        message = dict(message)
        for call in message.pop("tool_calls", None) or ():
            message["content"] += self.write_call(as_call(call))
        return message


def tool_call_message(calls: Sequence[Call], content: str = "") -> dict[str, Any]:
    """Return an assistant message that makes these calls."""
    tool_calls = []
    for index, call in enumerate(calls):
        suffix = str(index) if index else ""
        call_id = suffix.rjust(CALL_ID_LENGTH, "a")
        tool_calls.append({"type": "function", "id": call_id, "function": call._asdict()})
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


def _fixed_date_macro(date: str) -> str:
    """Return Jinja that redefines `strftime_now` to print `date`. transformers passes no functions to a template."""
    day = datetime.date.fromisoformat(date)
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in _STRFTIME_LETTERS]
    values = {code: day.strftime(code) for code in codes}
    return (
        "{% macro strftime_now(format) %}"
        "{% set result = namespace(text=format) %}"
        "{% for code, value in " + json.dumps(values) + ".items() %}"
        "{% set result.text = result.text.replace(code, value) %}"
        "{% endfor %}"
        "{{ result.text }}"
        "{% endmacro %}\n"
    )


def _has_role(messages: Messages, role: str) -> bool:
    return any(message["role"] == role for message in messages)


def _replace_role(messages: Messages, old: str, new: str) -> Messages:
    replaced = [message | {"role": new} if message["role"] == old else message for message in messages]
    return _merge_adjacent(replaced, new)


def _merge_adjacent(messages: Messages, role: str) -> Messages:
    """Merge this role's turns where they follow each other, since many templates want the roles to alternate."""
    merged: Messages = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] == role:
            merged[-1] = merged[-1] | {"content": f"{merged[-1]['content']}\n\n{message['content']}"}
        else:
            merged.append(message)
    return merged


def _content_as_parts(messages: Messages, media: Sequence[str]) -> Messages:
    """Turn each content into a list of parts. Markers become media parts, and with no marker the media go first."""
    if not media:  # Then a marker is ordinary text.
        return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    converted = []
    marked_kinds = []
    for message in messages:
        parts = []
        for piece in _MEDIA_MARKER.split(message["content"]):
            if piece in MEDIA_MARKERS:
                kind = piece.strip("<>")
                parts.append({"type": kind})
                marked_kinds.append(kind)
            elif piece:
                parts.append({"type": "text", "text": piece})
        converted.append(message | {"content": parts})

    if not marked_kinds:
        first_user = next(message for message in converted if message["role"] == "user")
        first_user["content"] = [{"type": kind} for kind in media] + first_user["content"]
    elif marked_kinds != list(media):
        raise ValueError(
            f"it has {len(media)} {media[0]} files, but its prompt marks {marked_kinds}. Give each one marker, or use "
            "none"
        )
    return converted
