"""Qwen's language models, and their XML format for tool calls. Those that also take media are in qwen_vl.py."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat, Parameters, from_json, from_literal, parse_expression
from orarl.types import Call

USAGE = "a call must be <function=NAME><parameter=KEY>VALUE</parameter></function>"
_FUNCTION = re.compile(r"<function=(?P<name>[^<>\n]+)>\s*")
_PARAMETER = re.compile(r"(?P<key>[^<>\n]+)>(?P<value>.*)</parameter>", re.S)  # what follows "<parameter="


class Qwen(Family):
    """Qwen2, Qwen2.5 and Qwen3 have Llama's blocks."""

    model_types = ("qwen2", "qwen3")
    shares_prefix = True
    llama_blocks = True
    vllm_takes_adapters = True


class QwenMoe(Family):
    """Qwen3's mixtures of experts have plain attention."""

    model_types = ("qwen3_moe",)
    shares_prefix = True


class Qwen35(Family):
    """Qwen3.5 has linear attention, by the gated delta rule, in most of its layers."""

    model_types: tuple[str, ...] = ("qwen3_5_text",)
    shares_prefix = True
    vllm_takes_adapters = True
    recurrent_layer = "Qwen3_5GatedDeltaNet"


class XmlCalls(CallFormat):
    """The format of Qwen3.5 and Qwen3-Coder has no quotes, so a value's type comes from the tool's schema."""

    def read_body(self, body: str, parameters: Parameters) -> Call:
        body = body.strip()
        head, *pieces = body.removesuffix("</function>").split("<parameter=")
        function = _FUNCTION.fullmatch(head)
        if function is None or not body.endswith("</function>"):
            raise ValueError(USAGE)
        schema = parameters.get(function["name"], {})
        properties = schema.get("properties", {})

        arguments = {}
        for piece in pieces:
            parameter = _PARAMETER.fullmatch(piece.rstrip())
            if parameter is None:
                raise ValueError(USAGE)
            key = parameter["key"]
            text = parameter["value"].removeprefix("\n").removesuffix("\n")
            arguments[key] = _parse_value(text, _json_types(properties.get(key), schema))
        return Call(function["name"], arguments)


def _parse_value(text: str, types: set[str]) -> Any:
    """Parse a value that has one of these JSON types. What does not parse stays text, for the tool to refuse."""
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" not in types:
        with suppress(ValueError):
            return from_json(text)
        with suppress(ValueError):  # Some templates spell values as Python does.
            return from_literal(parse_expression(text))
    return text


def _json_types(schema: Any, root: Mapping[str, Any], followed_refs: tuple[str, ...] = ()) -> set[str]:
    """Return the JSON types that a schema names, or implies by its constants. A `$ref` is looked up in `root`."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type", [])
    types = set(declared) if isinstance(declared, list) else {declared}

    enum = schema.get("enum", ())
    if any(isinstance(value, str) for value in (*enum, schema.get("const"))):
        types.add("string")
    if schema.get("nullable") or None in enum:
        types.add("null")
    for combinator in ("anyOf", "oneOf", "allOf"):
        for part in schema.get(combinator, ()):
            types |= _json_types(part, root, followed_refs)

    ref = schema.get("$ref", "")
    if ref.startswith("#/") and ref not in followed_refs:
        target = root
        for key in ref.split("/")[1:]:
            target = target.get(key, {})
        types |= _json_types(target, root, (*followed_refs, ref))
    return types
