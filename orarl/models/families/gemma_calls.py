"""Read tool calls as Gemma 4 writes them."""

import json
import re

from orarl.models.tool_calls import CallFormat, Parameters, from_json
from orarl.types import Call

QUOTE = '<|"|>'
USAGE = "a call must be call:NAME{KEY:VALUE,...}"
_CALL = re.compile(r"call:(?P<name>[^\s{]+)(?P<arguments>\{.*\})", re.S)
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_PYTHON_NONE = re.compile(r"(?<=[:,\[])None(?=[,}\]])")


class GemmaCalls(CallFormat):
    """The arguments are like JSON, but keys are bare, and a control token quotes strings, which have no escapes.

    An example is `call:search{query:<|"|>cats<|"|>,limit:3}`.
    """

    tags = ("<|tool_call>", "<tool_call|>")

    def read_body(self, body: str, parameters: Parameters) -> Call:
        match = _CALL.fullmatch(body.strip())
        if match is None or match["arguments"].count(QUOTE) % 2 == 1:
            raise ValueError(USAGE)
        json_text = ""
        for index, piece in enumerate(match["arguments"].split(QUOTE)):
            is_string = index % 2 == 1
            json_text += json.dumps(piece) if is_string else _syntax_as_json(piece)
        try:
            return Call(match["name"], from_json(json_text))
        except ValueError as error:
            raise ValueError(USAGE) from error


def _syntax_as_json(syntax: str) -> str:
    """Rewrite the text between two strings. Early versions of the template spell null as Python does."""
    syntax = _PYTHON_NONE.sub("null", syntax)
    return _BARE_KEY.sub(lambda match: json.dumps(match[1].strip()) + ":", syntax)
