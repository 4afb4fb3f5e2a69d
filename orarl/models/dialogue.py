"""How tools appear in a chat: their schemas in the prompt, and the ids between one assistant turn and the next."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from orarl.calls import CUT
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.models.template import QUESTION
from orarl.models.turns import ANSWER, REPLY, TurnFormat
from orarl.types import Messages

RESULT = "a-result-goes-here"
_LAST_WORD = re.compile(r"^[0-9A-Za-z.,+\ufffd-]{1,40}")  # of reversed text
Schemas = Sequence[dict[str, Any]]


class Dialogue:
    """A model's chat template, as far as tools need it."""

    def __init__(self, files: ModelFiles, turns: TurnFormat) -> None:
        self.files, self.tokenizer, self.turns = files, files.tokenizer, turns

    def offer(self, messages: Messages, run: Schemas, shown: Schemas = ()) -> tuple[Messages, dict[str, Any]]:
        """The messages with our system prompt, and the template's further arguments. `shown` tools are never run."""
        if not (schemas := [*run, *shown]):
            return messages, {}
        text = self.files.family.call_instruction
        options = {"tools": [{"type": "function", "function": schema} for schema in schemas]}
        if not self.turns.template.takes_tools:
            lines = (json.dumps(schema, ensure_ascii=False, separators=(",", ":")) for schema in schemas)
            text, options = "\n".join(["You have these tools:", *lines, text]), {}
        elif not run:
            return messages, options
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return [{"role": "system", "content": text}, *messages], options

    def text(self, ids: Sequence[int]) -> str:
        """A sampled turn. Special tokens stay, as in some models the call's tags are such."""
        kept = ids[:-1] if ids and ids[-1] in self.files.eos_ids else ids
        text = self.tokenizer.decode(list(kept), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return self.turns.unwrapped(text)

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
    def _between(self) -> tuple[list[int], list[int]]:
        """What the template writes before a tool's result, and after it. Without a tool role, the user reports it."""
        for role in ("tool", "user"):
            text = self.turns.template.probe([QUESTION, REPLY, {"role": role, "content": RESULT}])
            before, found, after = text.partition(ANSWER)[2].removeprefix(self.turns.ending).partition(RESULT)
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
