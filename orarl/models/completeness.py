"""Find what a chat template left out of a prompt. Templates silently skip what they have no branch for."""

import json
import re
from typing import Any

from orarl.errors import brief
from orarl.models.template import MEDIA_MARKERS, ChatTemplate
from orarl.types import THINK, Messages

MAX_CACHED_SHAPES = 4096
_TAG_OR_SWITCH = re.compile(r"</?[^<>\s]{1,40}>|/\w+")  # as in <image> and /no_think


class CompletenessCheck:
    """Checks that each message, each tool call and each tool is in the rendered text.

    Two things may be missing by the template's design: the thought of an earlier turn, and a switch that the template
    consumes, such as `/no_think`.
    """

    def __init__(self, template: ChatTemplate, end_of_thought: str) -> None:
        self.template = template
        self.closing_tags = {THINK[1], end_of_thought}
        self.dropped_by_shape: dict[tuple, int | None] = {}

    def find_omission(self, messages: Messages, text: str, template_kwargs: dict[str, Any]) -> str | None:
        """Describe the first thing that `text`, which the template made of the messages, lacks. None is nothing."""
        index = self._find_missing_message(messages, text)
        if index is None:
            index = self._find_dropped_by_shape(messages, template_kwargs)
        if index is not None:
            message = messages[index]
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            calls = f" with its calls of {', '.join(names)}" if names else ""
            return f"all or part of the {message['role']} message {brief(message['content'])}{calls}"

        for tool in template_kwargs.get("tools", ()):
            name = str(tool["function"]["name"])
            if not self._appears_in(name, text):
                return f"the tool {name}"
        return None

    def _find_missing_message(self, messages: Messages, text: str) -> int | None:
        for index, message in enumerate(messages):
            if not self._appears_in(self._content_after_thought(message), text):
                return index
            for call in message.get("tool_calls", ()):
                if not self._appears_in(call["function"]["name"], text):
                    return index
        return None

    def _content_after_thought(self, message: dict[str, Any]) -> str:
        content = message["content"]
        if message["role"] == "assistant":
            for tag in self.closing_tags:
                content = content.rpartition(tag)[2]
        return content

    def _appears_in(self, content: str, text: str) -> bool:
        """Say whether the words of `content` are in `text`, in their order.

        Templates may trim a message, write it as a JSON string, and put the model's tokens in place of its media.
        """
        if content in text:
            return True
        position = 0
        for word in _TAG_OR_SWITCH.sub(self._blank_if_consumed, content).split():
            json_spelling = json.dumps(word, ensure_ascii=False)[1:-1]
            starts = [text.find(spelling, position) for spelling in {word, json_spelling}]
            starts = [start for start in starts if start >= 0]
            if not starts:
                return False
            position = min(starts) + len(word)
        return True

    def _blank_if_consumed(self, match: re.Match) -> str:
        marker = match[0]
        return " " if marker in MEDIA_MARKERS or marker in self.template.source else marker

    def _find_dropped_by_shape(self, messages: Messages, template_kwargs: dict[str, Any]) -> int | None:
        """Return the index of a message that the template drops from any conversation of this shape.

        A short message such as "a" is in any text by chance. So each shape, which is an order of roles and calls, is
        rendered once with a unique word in each place.
        """
        turns = []
        for message in messages:
            has_text = bool(self._content_after_thought(message).strip())
            turns.append((message["role"], has_text, len(message.get("tool_calls", ()))))
        shape = (bool(template_kwargs), tuple(turns))
        if shape not in self.dropped_by_shape:
            if len(self.dropped_by_shape) >= MAX_CACHED_SHAPES:
                self.dropped_by_shape.clear()
            self.dropped_by_shape[shape] = self._probe_shape(messages, template_kwargs)
        return self.dropped_by_shape[shape]

    def _probe_shape(self, messages: Messages, template_kwargs: dict[str, Any]) -> int | None:
        probes = []
        index_by_word = {}
        for index, message in enumerate(messages):
            probe: dict[str, Any] = message | {"content": ""}
            if self._content_after_thought(message).strip():
                word = f"message_{index}_goes_here"
                probe["content"] = word
                index_by_word[word] = index
            if "tool_calls" in message:
                probe["tool_calls"] = []
                for call_index, call in enumerate(message["tool_calls"]):
                    word = f"argument_{index}_{call_index}_goes_here"
                    function = call["function"] | {"arguments": {"key": word}}
                    probe["tool_calls"].append(call | {"function": function})
                    index_by_word[word] = index
            probes.append(probe)
        text = self.template.render(probes, **template_kwargs)
        return next((index for word, index in index_by_word.items() if word not in text), None)
