"""Qwen's language models. Those that also take media are in qwen_vl.py."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat, Parameters, from_json, from_literal, parse_expression
from orarl.types import Call


class XmlCalls(CallFormat):
    """The form of Qwen3.5 and Qwen3-Coder. It has no quotes, so a value's type comes from the tool's schema."""

    def read_body(self, body: str, parameters: Parameters) -> Call:
        head, *pieces = body.strip().removesuffix("</function>").split("<parameter=")
        name = re.fullmatch(r"<function=([^<>\n]+)>\s*", head)
        found = [re.fullmatch(r"([^<>\n]+)>(.*)</parameter>", piece.rstrip(), re.S) for piece in pieces]
        if not (name and body.rstrip().endswith("</function>") and all(found)):
            raise ValueError("a call must be <function=NAME><parameter=KEY>VALUE</parameter></function>")
        schema = parameters.get(name[1], {})
        types = schema.get("properties", {})
        texts = {match[1]: match[2].removeprefix("\n").removesuffix("\n") for match in found if match}
        return Call(name[1], {key: _typed(text, _kinds(types.get(key), schema)) for key, text in texts.items()})


def _typed(text: str, kinds: set[str]) -> Any:
    """What does not fit its type stays text, for the tool to refuse. Some templates spell values as Python does."""
    if "null" in kinds and text.strip() in ("null", "None"):
        return None
    if "string" not in kinds:
        with suppress(ValueError):
            return from_json(text)
        with suppress(ValueError):
            return from_literal(parse_expression(text))
    return text


def _kinds(schema: Any, root: Mapping[str, Any], followed: tuple[str, ...] = ()) -> set[str]:
    """Return the JSON types that a schema names, or implies by its constants, through references into `root`."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type", [])
    kinds = set(declared) if isinstance(declared, list) else {declared}
    if any(isinstance(value, str) for value in (*schema.get("enum", ()), schema.get("const"))):
        kinds.add("string")
    if schema.get("nullable") or None in schema.get("enum", ()):
        kinds.add("null")
    for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        kinds |= _kinds(part, root, followed)
    reference = schema.get("$ref", "")
    if reference.startswith("#/") and reference not in followed:
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key, {})
        kinds |= _kinds(target, root, (*followed, reference))
    return kinds


class Qwen(Family):
    model_types = "qwen2", "qwen3"
    shares_prefix = llama_blocks = vllm_takes_adapters = True


class QwenMoe(Family):
    model_types = ("qwen3_moe",)
    shares_prefix = True


class Qwen35(Family):
    model_types: tuple[str, ...] = ("qwen3_5_text",)
    shares_prefix = vllm_takes_adapters = True
    recurrent_layer = "Qwen3_5GatedDeltaNet"
