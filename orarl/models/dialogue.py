"""How tools appear in a chat: their schemas in the prompt, and the ids between one assistant turn and the next."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jinja2

from orarl.calls import CUT
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.types import Messages, message_text

REPLY, RESULT = "a-reply-goes-here", "a-result-goes-here"
_LAST_WORD = re.compile(r"^[0-9A-Za-z.,+\ufffd-]{1,40}")  # of reversed text
QUESTION = {"role": "user", "content": "?"}


class Dialogue:
    """A model's chat template, as far as tools need it."""

    def __init__(self, files: ModelFiles, template_kwargs: dict[str, Any]) -> None:
        self.files, self.tokenizer, self.template_kwargs = files, files.tokenizer, template_kwargs

    def offer(self, messages: Messages, schemas: Sequence[dict[str, Any]]) -> tuple[Messages, dict[str, Any]]:
        """The messages with our system prompt, and the template's further arguments."""
        text = self.files.family.call_instruction
        options = {"tools": [{"type": "function", "function": schema} for schema in schemas]}
        if not self._takes_tools:
            lines = (json.dumps(schema, ensure_ascii=False, separators=(",", ":")) for schema in schemas)
            text, options = "\n".join(["You have these tools:", *lines, text]), {}
        if messages[0]["role"] == "system":
            text, messages = f"{message_text(messages[0])}\n\n{text}", messages[1:]
        return [{"role": "system", "content": text}, *messages], options

    def text(self, ids: Sequence[int]) -> str:
        """A sampled turn. Special tokens stay, as in some models the call's tags are such."""
        kept = ids[:-1] if ids and ids[-1] in self.files.eos_ids else ids
        return self.tokenizer.decode(list(kept), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def observation(self, result: str, last_token: int, limit: int) -> tuple[str, list[int]]:
        """The result as the model sees it, and the ids that take a turn ending in `last_token` to the next one."""
        result = result.encode(errors="replace").decode()
        if len(ids := self._encode(result)) > limit:
            kept = self.tokenizer.decode(ids[: max(0, limit - len(self._encode(CUT)))])
            # Half a number or word would read as a whole one.
            result = _LAST_WORD.sub("", kept[::-1], count=1)[::-1] + CUT
            ids = self._encode(result)
        before, after = self._between
        return result, [*(before[1:] if before[:1] == [last_token] else before), *ids, *after]

    def _encode(self, text: str) -> list[int]:
        return self.files.codec.encode([self.files.codec.escape(text)])[0].tolist()

    @cached_property
    def _takes_tools(self) -> bool:
        probe = {"name": RESULT, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return RESULT in self._render([QUESTION], tools=[{"type": "function", "function": probe}])

    @cached_property
    def _between(self) -> tuple[list[int], list[int]]:
        """What the template writes before a tool's result, and after it. Without a tool role, the user reports it."""
        for role in ("tool", "user"):
            chat = [QUESTION, {"role": "assistant", "content": REPLY}, {"role": role, "content": RESULT}]
            before, found, after = self._render(chat).partition(REPLY)[2].partition(RESULT)
            if found:
                if "<tool_response>" not in before:
                    before, after = before + "<tool_response>", "</tool_response>" + after
                first, second = (self.tokenizer.encode(text, add_special_tokens=False) for text in (before, after))
                return first, second
        raise InputError(
            "Tools need a chat template that takes several turns, and model.path has none. Use a chat model."
        )

    def check(self) -> None:
        self._between  # noqa: B018

    def _render(self, chat: Messages, **options: Any) -> str:
        """Empty if the template refuses."""
        owner = self.files.vision.processor if self.files.vision else self.tokenizer
        if self.files.vision:
            chat = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in chat]
        try:
            return owner.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, **self.template_kwargs, **options
            )
        except (jinja2.TemplateError, ValueError, TypeError):
            return ""
