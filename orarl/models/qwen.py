"""Qwen's language models. Those that also take media are in qwen_vl.py."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orarl.calls import CallFormat, Parameters, from_json
from orarl.models.family import Family
from orarl.types import Call


class XmlCalls(CallFormat):
    """The form of Qwen3.5 and Qwen3-Coder. It has no quotes, so a value's type comes from the tool's schema."""

    def read_body(self, body: str, parameters: Parameters) -> Call:
        head, *pieces = body.strip().removesuffix("</function>").split("<parameter=")
        name = re.fullmatch(r"<function=([^<>\n]+)>\s*", head)
        found = [re.fullmatch(r"([^<>\n]+)>(.*)</parameter>", piece.rstrip(), re.S) for piece in pieces]
        if not (name and body.rstrip().endswith("</function>") and all(found)):
            raise ValueError("a call must be <function=NAME><parameter=KEY>VALUE</parameter></function>")
        types = parameters.get(name[1], {}).get("properties", {})
        texts = {match[1]: match[2].removeprefix("\n").removesuffix("\n") for match in found if match}
        return Call(name[1], {key: _typed(text, types.get(key, {})) for key, text in texts.items()})


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """What does not fit its type stays text, for the tool to refuse. The template spells constants as Python does."""
    listed = (part.get("type") for part in (schema, *schema.get("anyOf", ())))
    kinds = {kind for own in listed for kind in (own if isinstance(own, list) else [own])}
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if "string" not in kinds or (spelled == "null" and ("null" in kinds or schema.get("nullable"))):
        with suppress(ValueError):
            return from_json(spelled)
    return text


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
