"""A model's chat template, and what it takes: a system turn, tools, calls, and content as text or as parts."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from orarl.models.skeleton import Skeletons
from orarl.models.tool_calls import as_call
from orarl.types import Call, Messages

MARKERS = "<image>", "<video>"  # where a prompt places its media
SYSTEM_ROLES = "system", "developer"
ASKED, SOUGHT = "a-question-goes-here", "a-probe-goes-here"
QUESTION = {"role": "user", "content": ASKED}
_DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjmMprRSTuUVwWxXyYzZ"]


class ChatTemplate:
    """Writes messages whose content is text. What the template has no place for goes where it has one."""

    def __init__(
        self,
        owner: Any,
        write_call: Callable[[Call], str],
        options: Mapping[str, Any],
        date: str | None = None,
        parts: bool = False,
    ) -> None:
        """`owner` is the tokenizer or, with `parts`, the processor. `date` stands for today."""
        self.owner, self.write_call, self.options, self.parts = owner, write_call, dict(options), parts
        self.source = str(owner.chat_template or "")
        self.tells_date = "strftime_now" in self.source
        self.preamble = _fixed_date_macro(date) if date and self.tells_date else ""
        self.parts = parts or ASKED not in self.probe([QUESTION])

    def render(self, messages: Messages, media: Sequence[str] = (), generate: bool = True, **options: Any) -> str:
        """`media` are the kinds of the prompt's files. With `generate`, the text ends where a reply starts."""
        if generate and not media and not options and (text := self._skeletons.fill(messages)) is not None:
            return text
        return self._apply(self.adapted(messages), media, generate, options)

    @cached_property
    def _skeletons(self) -> Skeletons:
        return Skeletons(self._source_for(None), lambda messages: self.probe(self.adapted(messages)))

    def adapted(self, messages: Messages) -> Messages:
        """Give each message a role that the template writes."""
        if any(message["role"] == "developer" for message in messages) and not self.takes_developer:
            messages = _joined([m | {"role": "system"} if m["role"] == "developer" else m for m in messages], "system")
        if any(message["role"] == "tool" or message.get("tool_calls") for message in messages) and not self.takes_calls:
            messages = _joined([self._without_calls(message) for message in messages])
        if any(message["role"] == "system" for message in messages) and not self.takes_system:
            messages = _joined([m | {"role": "user"} if m["role"] == "system" else m for m in messages])
        return messages

    def probe(self, messages: Messages, generate: bool = True, **options: Any) -> str:
        """The template's own text for these messages; empty if it refuses them."""
        try:
            return self._apply(messages, (), generate, options)
        except Exception:  # Jinja's own, and those of the operations that a template applies to a message
            return ""

    @cached_property
    def takes_system(self) -> bool:
        return SOUGHT in self.probe([{"role": "system", "content": SOUGHT}, QUESTION])

    @cached_property
    def takes_developer(self) -> bool:
        """A template that prints any role's name has taught its model no such role."""
        return "developer" in self.source and SOUGHT in self.probe([{"role": "developer", "content": SOUGHT}, QUESTION])

    @cached_property
    def takes_tools(self) -> bool:
        schema = {"name": SOUGHT, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return SOUGHT in self.probe([QUESTION], tools=[{"type": "function", "function": schema}])

    @cached_property
    def takes_calls(self) -> bool:
        call = {"type": "function", "id": "a" * 9, "function": {"name": SOUGHT, "arguments": {}}}
        return SOUGHT in self.probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], False)

    def _apply(self, messages: Messages, media: Sequence[str], generate: bool, options: Mapping[str, Any]) -> str:
        chat = _with_parts(messages, media) if self.parts else messages
        given = {name: value for name, value in {**self.options, **options}.items() if name in self.source}
        if self.preamble:
            given["chat_template"] = self.preamble + self._source_for(given.get("tools"))
        return self.owner.apply_chat_template(chat, tokenize=False, add_generation_prompt=generate, **given)

    def _source_for(self, tools: Any) -> str:
        """Return the Jinja text that transformers would pick, as a tokenizer may have a second template for tools."""
        named = self.owner.chat_template
        if not isinstance(named, dict):
            return named or ""
        return named["tool_use" if tools and "tool_use" in named else "default"]

    def _without_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] == "tool":
            return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        calls = "".join(self.write_call(as_call(call)) for call in message.get("tool_calls") or ())
        return {key: value for key, value in message.items() if key != "tool_calls"} | {
            "content": message["content"] + calls
        }


def _fixed_date_macro(date: str) -> str:
    """Return Jinja that redefines `strftime_now` to print `date`. transformers passes no functions to a template."""
    day = datetime.date.fromisoformat(date)
    values = {code: day.strftime(code) for code in _DATE_CODES}
    return (
        "{% macro strftime_now(format) %}"
        "{% set result = namespace(text=format) %}"
        "{% for code, value in " + json.dumps(values) + ".items() %}"
        "{% set result.text = result.text.replace(code, value) %}"
        "{% endfor %}"
        "{{ result.text }}"
        "{% endmacro %}\n"
    )


def _joined(messages: Messages, role: str = "user") -> Messages:
    """Join this role's turns where they follow each other, since such templates want the roles to alternate."""
    result: Messages = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] == role:
            result[-1] = result[-1] | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
        else:
            result.append(message)
    return result


def _with_parts(messages: Messages, media: Sequence[str]) -> Messages:
    """Every content as a list of parts. Markers become media parts; with no marker, the media go first."""
    result = []
    for message in messages:
        text = message["content"]  # in a record without media, markers are text
        pieces = list(filter(None, re.split(f"({'|'.join(MARKERS)})", text))) if media else [text]
        parts = [{"type": p[1:-1]} if media and p in MARKERS else {"type": "text", "text": p} for p in pieces]
        result.append(message | {"content": parts})
    marked = [part["type"] for message in result for part in message["content"] if "text" not in part]
    if media and not marked:
        next(m for m in result if m["role"] == "user")["content"][:0] = [{"type": kind} for kind in media]
    elif marked != list(media):
        raise ValueError(
            f"it has {len(media)} {media[0]} files, but its prompt marks {marked}. Give each one marker, or use none"
        )
    return result
