"""Llama, and the models that have its blocks."""

import re
from collections.abc import Sequence

from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat, Parameters, from_json
from orarl.types import Call

_CALL_START = re.compile(r'''\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"''')


class Llama(Family):
    """Llama and Mistral have the plain decoder that every fast path supports."""

    model_types = ("llama", "mistral")
    shares_prefix = True
    llama_blocks = True
    vllm_takes_adapters = True


class BareCalls(CallFormat):
    """In Llama 3.1 and later, a call is a whole turn: one JSON object with a name and its parameters, and no tags."""

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        text = turn.strip().removeprefix("<|python_tag|>").lstrip()
        if not _CALL_START.match(text):
            return []  # A final response may be JSON too.
        try:
            call = from_json(text)
        except ValueError as error:
            return [error]
        if not isinstance(call["parameters"], dict):
            return [ValueError('a call must be {"name": ..., "parameters": {...}}')]
        return [Call(call["name"], call["parameters"])]
