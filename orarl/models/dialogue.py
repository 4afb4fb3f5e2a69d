"""How tools appear in a chat: their schemas in the prompt, the form of a call, and what stands between two turns."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.families.gemma_calls import GemmaCalls
from orarl.models.families.llama import BareCalls
from orarl.models.families.python_calls import PythonCalls
from orarl.models.families.qwen import XmlCalls
from orarl.models.files import ModelFiles
from orarl.models.template import QUESTION, SOUGHT, SYSTEM_ROLES
from orarl.models.tool_calls import CUT, CallFormat
from orarl.models.turns import ANSWER, REPLY, TurnFormat
from orarl.types import MEDIA_MARK, Call, Media, Messages

# A model has the format that reads the calls which its template writes.
CALL_FORMATS = CallFormat(), XmlCalls(), BareCalls(), GemmaCalls(), PythonCalls()
RESULT = "a-result-goes-here"
PROBE = Call(SOUGHT, {"word": "7", "times": 2})
_LAST_WORD = re.compile(r"^[0-9A-Za-z.,+\ufffd-]{1,40}")  # of reversed text
Schemas = Sequence[dict[str, Any]]


def calling(calls: Sequence[Call], content: str = "") -> dict[str, Any]:
    """An assistant's message."""
    listed = [{"type": "function", "id": _call_id(n), "function": call._asdict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def _call_id(number: int) -> str:
    return str(number or "").rjust(9, "a")  # Mistral's templates insist on nine characters


class Dialogue:
    """A model's chat template, as far as tools need it."""

    def __init__(self, files: ModelFiles, turns: TurnFormat) -> None:
        self.files, self.tokenizer, self.turns = files, files.tokenizer, turns

    @cached_property
    def template_calls(self) -> bool:
        """Whether the template has a form of its own for calls, which the model has then learned."""
        return self.files.family.calls is None and self.turns.template.takes_calls

    @cached_property
    def calls(self) -> CallFormat:
        if not self.template_calls:
            return self.files.family.calls or CallFormat()
        written = self.text(self.tokenizer.encode(self.turns.write_message(calling([PROBE])), add_special_tokens=False))
        types = {SOUGHT: {"properties": {"word": {"type": "string"}}}}
        if known := next((form for form in CALL_FORMATS if form.read(written, types) == [PROBE]), None):
            return known
        raise InputError(
            f"model.path writes a tool call as {brief(written, 160)}, which is none of the forms that we read: "
            "Hermes', Qwen's XML, Llama's, Gemma 4's and LFM2's. Subclass orarl.models.CallFormat, and name it in your "
            "own model.family; docs/architecture.md shows how."
        )

    def offer(self, messages: Messages, run: Schemas, shown: Schemas = ()) -> tuple[Messages, dict[str, Any]]:
        """The messages with any system prompt of ours, and the template's arguments. `shown` tools never run."""
        if not (schemas := [*run, *shown]):
            return messages, {}
        options = {"tools": [{"type": "function", "function": schema} for schema in schemas]}
        if self.turns.template.takes_tools and (self.template_calls or not run):
            return messages, options
        if self.template_calls:
            example = self.turns.write_message(calling([Call("NAME", {"KEY": "VALUE"})]))
            text = (
                f"To use a tool, write: {self.files.codec.escape(example.removesuffix(self.turns.end or '')).strip()}"
            )
        else:
            text = self.calls.instruction
        if not self.turns.template.takes_tools:
            lines = (json.dumps(schema, ensure_ascii=False, separators=(",", ":")) for schema in schemas)
            text, options = "\n".join(["You have these tools:", *lines, text]), {}
        if messages[0]["role"] in SYSTEM_ROLES:
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return [{"role": "system", "content": text}, *messages], options

    def text(self, ids: Sequence[int]) -> str:
        """A sampled turn. Special tokens stay, as in some models the call's tags are such."""
        kept = ids[:-1] if ids and ids[-1] in self.files.eos_ids else ids
        text = self.tokenizer.decode(list(kept), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return self.turns.unwrapped(text)

    def cut(self, result: str, limit: int) -> str:
        """To so many tokens of text. Its media all stay."""
        pieces = result.encode(errors="replace").decode().split(MEDIA_MARK)
        if sum(map(len, rows := [self._encode(self.files.codec.escape(piece)) for piece in pieces])) <= limit:
            return MEDIA_MARK.join(pieces)
        room = max(0, limit - len(self._encode(CUT)))
        for number, ids in enumerate(rows):
            if 0 <= room < len(ids):  # half a number or word would read as a whole one
                pieces[number] = _LAST_WORD.sub("", self.tokenizer.decode(ids[:room])[::-1], count=1)[::-1] + CUT
            elif room < 0:
                pieces[number] = ""
            room -= len(ids)
        return MEDIA_MARK.join(pieces)

    def opening(self, text: str, media: Sequence[Media]) -> list[int]:
        """The rest of the user's turn, up to where the reply starts."""
        return self._encode(self.files.codec.escape(text) + self.turns.prompt, media)

    def observation(self, results: Sequence[tuple[str, str]], media: Sequence[Media], last_token: int) -> list[int]:
        """The ids that take a turn ending in `last_token` to the next. `results` are each call's tool and its text."""
        ids = self._encode(self._between([(name, self.files.codec.escape(text)) for name, text in results]), media)
        return ids[1:] if ids[0] in self.files.eos_ids and last_token in self.files.eos_ids else ids

    def _encode(self, text: str, media: Sequence[Media] = ()) -> list[int]:
        first, *pieces = text.split(MEDIA_MARK) if media else [text]
        whole = first + "".join(
            self.files.vision.expand(item) + piece for item, piece in zip(media, pieces, strict=True)
        )
        return self.files.codec.encode([whole])[0].tolist()

    def _between(self, results: Sequence[tuple[str, str]]) -> str:
        if not self.turns.template.takes_calls:
            before, after = self._around_result
            return before + "</tool_response><tool_response>".join(text for _, text in results) + after
        asked = calling([Call(name, {"word": SOUGHT}) for name, _ in results])  # a result may repeat its call's name
        told = [
            {"role": "tool", "name": name, "tool_call_id": call["id"], "content": text}
            for call, (name, text) in zip(asked["tool_calls"], results, strict=True)
        ]
        probe = self.turns.template.probe
        whole = probe([QUESTION, asked, *told]) or probe(
            [QUESTION, calling([PROBE]), *told]
        )  # some take one call a turn
        rest = whole.partition(SOUGHT)[2]
        if not (ends := [place for end in self.turns.ends if (place := rest.find(end)) >= 0]):
            raise InputError(
                f"The chat template of model.path follows a call with {brief(rest, 160)}, which has none of the "
                "model's end tokens. Add the one that ends a call to eos_token_id in its generation_config.json."
            )
        rest = rest[min(ends) :]
        if rest.rstrip().endswith(self.turns.tags[0]) and not self.turns.opened:
            return rest.rpartition(self.turns.tags[0])[0]  # the model opens each thought itself, as in its first turn
        return rest

    @cached_property
    def _around_result(self) -> tuple[str, str]:
        """Of a template with no place for calls. Without a tool role, the user reports the result."""
        for role in ("tool", "user"):
            text = self.turns.template.probe([QUESTION, REPLY, {"role": role, "content": RESULT}])
            before, found, after = text.partition(ANSWER)[2].removeprefix(self.turns.ending).partition(RESULT)
            if found:
                tagged = "<tool_response>" in before
                return (before, after) if tagged else (before + "<tool_response>", "</tool_response>" + after)
        raise InputError(
            "Tools need a chat template that takes several turns, and model.path has none. Use a chat model."
        )

    @cached_property
    def checked(self) -> bool:
        """Raises unless this model can play an episode."""
        return bool(self.calls and self._between([(SOUGHT, RESULT)]))
