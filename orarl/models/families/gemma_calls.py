"""Tool calls as Gemma 4 writes them."""

import json
import re

from orarl.models.tool_calls import CallFormat, Parameters, from_json
from orarl.types import Call

QUOTE = '<|"|>'
FORM = "a call must be call:NAME{KEY:VALUE,...}"
_BARE_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")


class GemmaCalls(CallFormat):
    """The arguments are like JSON, but keys are bare, and a control token quotes strings, which have no escapes."""

    tags = "<|tool_call>", "<tool_call|>"

    def read_body(self, body: str, parameters: Parameters) -> Call:
        found = re.fullmatch(r"call:([^\s{]+)(\{.*\})", body.strip(), re.S)
        if found is None or found[2].count(QUOTE) % 2:
            raise ValueError(FORM)
        pieces = found[2].split(QUOTE)
        pieces[0::2] = [_as_json(syntax) for syntax in pieces[0::2]]
        pieces[1::2] = [json.dumps(string) for string in pieces[1::2]]
        try:
            return Call(found[1], from_json("".join(pieces)))
        except ValueError as error:
            raise ValueError(FORM) from error


def _as_json(syntax: str) -> str:
    """Rewrite the text between two strings. Early versions of the template spell null as Python does."""
    syntax = re.sub(r"(?<=[:,\[])None(?=[,}\]])", "null", syntax)
    return _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", syntax)
