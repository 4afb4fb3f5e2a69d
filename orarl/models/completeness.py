"""Find what a chat template left out of a prompt. Templates skip in silence what they have no branch for."""

import json
import re
from typing import Any

from orarl.errors import brief
from orarl.models.template import MARKERS, ChatTemplate
from orarl.types import THINK, Messages

MAX_SHAPES = 4096
_MARKER = re.compile(r"(</?[^<>\s]{1,40}>|/\w+)")


class CompletenessCheck:
    """Checks that each message and each tool call is in the rendered text.

    Two things may be missing by the template's design: the thought of an earlier turn, and a switch that the template
    consumes, such as `/no_think`.
    """

    def __init__(self, template: ChatTemplate, end_of_thought: str) -> None:
        self.template, self.ends_of_thought = template, {THINK[1], end_of_thought}
        self.dropped_by_shape: dict[tuple, int | None] = {}

    def lost(self, messages: Messages, text: str, options: dict[str, Any]) -> str | None:
        """Describe the first thing that `text` lacks, or return None. `options` are the template's arguments."""
        place = self._first_missing(messages, text)
        if place is None:
            place = self._dropped_in_this_shape(messages, options)
        if place is not None:
            message = messages[place]
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            calls = f" with its calls of {', '.join(names)}" if names else ""
            return f"all or part of the {message['role']} message {brief(message['content'])}{calls}"
        for tool in options.get("tools", ()):
            if not self._shows(str(tool["function"]["name"]), text):
                return f"the tool {tool['function']['name']}"
        return None

    def _first_missing(self, messages: Messages, text: str) -> int | None:
        for place, message in enumerate(messages):
            if not self._shows(self._spoken(message), text):
                return place
            for call in message.get("tool_calls", ()):
                if not self._shows(call["function"]["name"], text):
                    return place
        return None

    def _spoken(self, message: dict[str, Any]) -> str:
        content = message["content"]
        if message["role"] == "assistant":
            for tag in self.ends_of_thought:
                content = content.rpartition(tag)[2]
        return content

    def _shows(self, content: str, text: str) -> bool:
        """Templates also trim a message, write it as a JSON string, and put a model's own tokens for its media."""
        if content in text:
            return True
        pieces = _MARKER.split(content)
        pieces[1::2] = [" " if mark in MARKERS or mark in self.template.source else mark for mark in pieces[1::2]]
        position = 0
        for word in "".join(pieces).split():
            spellings = {word, json.dumps(word, ensure_ascii=False)[1:-1]}
            starts = [start for spelling in spellings if (start := text.find(spelling, position)) >= 0]
            if not starts:
                return False
            position = min(starts) + len(word)
        return True

    def _dropped_in_this_shape(self, messages: Messages, options: dict[str, Any]) -> int | None:
        """A short message such as "a" is in any text by chance, so each order of roles is tried with unique words."""
        turns = [(m["role"], bool(self._spoken(m).strip()), len(m.get("tool_calls", ()))) for m in messages]
        shape = (bool(options), *turns)
        if shape not in self.dropped_by_shape:
            if len(self.dropped_by_shape) >= MAX_SHAPES:
                self.dropped_by_shape.clear()
            self.dropped_by_shape[shape] = self._dropped(messages, options)
        return self.dropped_by_shape[shape]

    def _dropped(self, messages: Messages, options: dict[str, Any]) -> int | None:
        probes, places = [], {}
        for place, message in enumerate(messages):
            probe: dict[str, Any] = message | {"content": ""}
            if self._spoken(message).strip():
                probe["content"] = f"message_{place}_goes_here"
                places[probe["content"]] = place
            if "tool_calls" in message:
                probe["tool_calls"] = []
                for number, call in enumerate(message["tool_calls"]):
                    value = f"argument_{place}_{number}_goes_here"
                    probe["tool_calls"].append(call | {"function": call["function"] | {"arguments": {"key": value}}})
                    places[value] = place
            probes.append(probe)
        text = self.template.render(probes, **options)
        return next((place for word, place in places.items() if word not in text), None)
