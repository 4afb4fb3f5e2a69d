"""Llama, and the models that have its blocks."""

import re
from collections.abc import Sequence

from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat, Parameters, from_json
from orarl.types import Call


class BareCalls(CallFormat):
    """The form of Llama 3.1 and later: a whole turn that is one object with a name and its parameters."""

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        text = turn.strip().removeprefix("<|python_tag|>").lstrip()
        if not re.match(r'''\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"''', text):
            return []  # a final reply may be JSON too
        try:
            call = from_json(text)
            if not isinstance(call["parameters"], dict):
                raise ValueError('a call must be {"name": ..., "parameters": {...}}')
            return [Call(call["name"], call["parameters"])]
        except ValueError as error:
            return [error]


class Llama(Family):
    model_types = "llama", "mistral"
    shares_prefix = llama_blocks = vllm_takes_adapters = True
