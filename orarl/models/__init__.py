"""What differs between models, one file per family, and a model's small files. No weights are read here."""

from typing import Any

from orarl import plugins
from orarl.models.families import gemma, lfm, llama, plain, qwen, qwen4, qwen_vl, smolvlm
from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat

__all__ = ["CallFormat", "Family"]
_BUILT_IN = (
    *(llama.Llama, plain.Plain, qwen.Qwen, qwen.QwenMoe, qwen.Qwen35),
    *(qwen_vl.Qwen25Vl, qwen_vl.Qwen3Vl, qwen_vl.Qwen35Vl, smolvlm.SmolVlm),
    *(qwen4.Qwen4, qwen4.Qwen4Vl, gemma.Gemma4, lfm.Lfm2, lfm.Lfm3),
)
FAMILIES: dict[str, type[Family]] = {kind: family for family in _BUILT_IN for kind in family.model_types}


def find_family(config: Any, own: str | None = None) -> Family:
    """The family of a transformers config. `own` is the setting `model.family`."""
    if own is not None:
        return plugins.load_subclass(own, "model.family", Family)()
    return (FAMILIES.get(config.model_type) or FAMILIES.get(config.get_text_config().model_type, Family))()
