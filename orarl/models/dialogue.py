"""Put tools into a chat: their schemas in the prompt, the format of a call, and the tokens between two turns."""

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
from orarl.models.template import PROBE_TEXT, QUESTION_MESSAGE, SYSTEM_ROLES, tool_call_message
from orarl.models.tool_calls import CUT, CallFormat
from orarl.models.turns import PROBE_RESPONSE, RESPONSE_MESSAGE, TurnFormat
from orarl.types import MEDIA_MARK, Call, Media, Messages

CALL_FORMATS = (CallFormat(), XmlCalls(), BareCalls(), GemmaCalls(), PythonCalls())
PROBE_RESULT = "a-result-goes-here"
# A format that mistakes a string of digits for a number, or a number for a string, misreads this call.
PROBE_CALL = Call(PROBE_TEXT, {"word": "7", "times": 2})
PROBE_PARAMETERS = {PROBE_TEXT: {"properties": {"word": {"type": "string"}}}}
_LAST_WORD = re.compile(r"[0-9A-Za-z.,+\ufffd-]{1,40}\Z")

Schemas = Sequence[dict[str, Any]]


class Dialogue:
    """The parts of a model's chat template that an episode with tools needs."""

    def __init__(self, files: ModelFiles, turns: TurnFormat) -> None:
        self.files = files
        self.tokenizer = files.tokenizer
        self.turns = turns
        self._supports_tools = False

    @cached_property
    def template_calls(self) -> bool:
        """Whether the chat template writes calls, in a format that the model has then learned."""
        return self.files.family.calls is None and self.turns.template.takes_calls

    @cached_property
    def calls(self) -> CallFormat:
        """The model's call format: its family's, or the one that reads what its template writes, or else Hermes'."""
        if not self.template_calls:
            return self.files.family.calls or CallFormat()
        written = self.turns.write_message(tool_call_message([PROBE_CALL]))
        as_sampled = self.text(self.tokenizer.encode(written, add_special_tokens=False))
        for call_format in CALL_FORMATS:
            if call_format.read(as_sampled, PROBE_PARAMETERS) == [PROBE_CALL]:
                return call_format
        raise InputError(
            f"model.path writes a tool call as {brief(as_sampled, 160)}, which is none of the forms that we read: "
            "Hermes', Qwen's XML, Llama's, Gemma 4's and LFM2's. Subclass orarl.models.CallFormat, and name it in your "
            "own model.family; docs/architecture.md shows how."
        )

    def check_supports_tools(self) -> None:
        """Raise `InputError` unless the model's calls can be read, and a result can be written after one."""
        if not self._supports_tools:  # This is called for every prompt, and it runs the template.
            self._supports_tools = bool(self.calls and self._render_results([(PROBE_TEXT, PROBE_RESULT)]))

    def offer_tools(
        self, messages: Messages, callable_tools: Schemas, shown_tools: Schemas = ()
    ) -> tuple[Messages, dict[str, Any]]:
        """Return the messages and the template's arguments that offer these tools. `shown_tools` are never run.

        What the template does not tell the model, about the tools or about how to call them, joins the system prompt.
        """
        schemas = [*callable_tools, *shown_tools]
        if not schemas:
            return messages, {}
        template_kwargs = {}
        lines = []
        if self.turns.template.takes_tools:
            template_kwargs["tools"] = [{"type": "function", "function": schema} for schema in schemas]
            if self.template_calls or not callable_tools:
                return messages, template_kwargs
        else:
            lines.append("You have these tools:")
            lines += [json.dumps(schema, ensure_ascii=False, separators=(",", ":")) for schema in schemas]
        lines.append(self._call_instruction())

        system_prompt = "\n".join(lines)
        if messages[0]["role"] in SYSTEM_ROLES:
            system_prompt = f"{messages[0]['content']}\n\n{system_prompt}"
            messages = messages[1:]
        return [{"role": "system", "content": system_prompt}, *messages], template_kwargs

    def text(self, ids: Sequence[int]) -> str:
        """Decode a sampled turn. Special tokens stay, since some models have them as the tags of a call."""
        return self.turns.unwrap(self.files.codec.decode_all(self.files.without_eos(ids)))

    def cut(self, result: str, limit: int) -> str:
        """Truncate a tool's result to `limit` tokens of text. All of its media stay."""
        valid_text = result.encode(errors="replace").decode()
        pieces = valid_text.split(MEDIA_MARK)
        ids_by_piece = [self._encode(self.files.codec.escape(piece)) for piece in pieces]
        if sum(map(len, ids_by_piece)) <= limit:
            return valid_text

        tokens_left = max(0, limit - len(self._encode(CUT)))
        for index, ids in enumerate(ids_by_piece):
            if tokens_left < 0:
                pieces[index] = ""
            elif tokens_left < len(ids):
                kept = self.tokenizer.decode(ids[:tokens_left])
                pieces[index] = _LAST_WORD.sub("", kept) + CUT  # Half a number or word would read as a whole one.
            tokens_left -= len(ids)
        return MEDIA_MARK.join(pieces)

    def opening(self, text: str, media: Sequence[Media]) -> list[int]:
        """Encode an environment's first observation, which ends the user's turn, and the generation prompt."""
        return self._encode(self.files.codec.escape(text) + self.turns.prompt, media)

    def observation(self, results: Sequence[tuple[str, str]], media: Sequence[Media], last_token: int) -> list[int]:
        """Encode all that lies between a turn that ends in `last_token` and the next turn.

        `results` has the tool's name and its output for each of the turn's calls.
        """
        escaped = [(name, self.files.codec.escape(output)) for name, output in results]
        ids = self._encode(self._render_results(escaped), media)
        if ids[0] in self.files.eos_ids and last_token in self.files.eos_ids:  # The model has written the EOS token.
            return ids[1:]
        return ids

    def _call_instruction(self) -> str:
        if not self.template_calls:
            return self.calls.instruction
        example = self.turns.write_message(tool_call_message([Call("NAME", {"KEY": "VALUE"})]))
        example = example.removesuffix(self.turns.eos_token or "")
        return f"To use a tool, write: {self.files.codec.escape(example).strip()}"

    def _encode(self, text: str, media: Sequence[Media] = ()) -> list[int]:
        if media:
            text = self.files.vision.join(text.split(MEDIA_MARK), media)
        return self.files.codec.encode([text])[0].tolist()

    def _render_results(self, results: Sequence[tuple[str, str]]) -> str:
        """Return the template's text from the EOS token of a turn with calls to the start of the next turn."""
        template = self.turns.template
        if not template.takes_calls:
            before, after = self._text_around_result
            return before + "</tool_response><tool_response>".join(output for _, output in results) + after

        # The calls have the real names, since a template may repeat a call's name in its result.
        call_message = tool_call_message([Call(name, {"word": PROBE_TEXT}) for name, _ in results])
        result_messages = [
            {"role": "tool", "name": name, "tool_call_id": call["id"], "content": output}
            for call, (name, output) in zip(call_message["tool_calls"], results, strict=True)
        ]
        conversation = template.probe([QUESTION_MESSAGE, call_message, *result_messages])
        if not conversation:  # Some templates take only one call in a turn.
            conversation = template.probe([QUESTION_MESSAGE, tool_call_message([PROBE_CALL]), *result_messages])

        after_call = conversation.partition(PROBE_TEXT)[2]
        eos_positions = [after_call.index(token) for token in self.turns.eos_tokens if token in after_call]
        if not eos_positions:
            raise InputError(
                f"The chat template of model.path follows a call with {brief(after_call, 160)}, which has none of the "
                "model's end tokens. Add the one that ends a call to eos_token_id in its generation_config.json."
            )
        text = after_call[min(eos_positions) :]

        opening_tag = self.turns.tags[0]
        if text.rstrip().endswith(opening_tag) and not self.turns.opened:
            return text.rpartition(opening_tag)[0]  # The model opens each thought itself, as in its first turn.
        return text

    @cached_property
    def _text_around_result(self) -> tuple[str, str]:
        """The text around a result, for a template that writes no calls. Without a tool role, the user reports it."""
        for role in ("tool", "user"):
            result_message = {"role": role, "content": PROBE_RESULT}
            conversation = self.turns.template.probe([QUESTION_MESSAGE, RESPONSE_MESSAGE, result_message])
            after_response = conversation.partition(PROBE_RESPONSE)[2].removeprefix(self.turns.ending)
            before, found, after = after_response.partition(PROBE_RESULT)
            if not found:
                continue
            if "<tool_response>" in before:
                return before, after
            return before + "<tool_response>", "</tool_response>" + after
        raise InputError(
            "Tools need a chat template that takes several turns, and model.path has none. Use a chat model."
        )
