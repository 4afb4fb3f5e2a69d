"""All that is known of a model without its weights: its family, its config, its tokenizer and its chat template.

`--help` imports this package, so the families import torch and transformers only inside their methods.
"""

from typing import Any

from orarl import plugins
from orarl.models.families import gemma, lfm, llama, plain, qwen, qwen4, qwen_vl, smolvlm
from orarl.models.family import Family
from orarl.models.tool_calls import CallFormat

__all__ = ["CallFormat", "Family"]

_BUILT_IN = (
    llama.Llama,
    plain.Plain,
    qwen.Qwen,
    qwen.QwenMoe,
    qwen.Qwen35,
    qwen_vl.Qwen25Vl,
    qwen_vl.Qwen3Vl,
    qwen_vl.Qwen35Vl,
    smolvlm.SmolVlm,
    qwen4.Qwen4,
    qwen4.Qwen4Vl,
    gemma.Gemma4,
    lfm.Lfm2,
    lfm.Lfm3,
)
FAMILIES: dict[str, type[Family]] = {model_type: family for family in _BUILT_IN for model_type in family.model_types}


def find_family(config: Any, import_path: str | None = None) -> Family:
    """Return the family of a transformers config, or the user's if `import_path`, which is `model.family`, is set."""
    if import_path is not None:
        family = plugins.load_subclass(import_path, "model.family", Family)
    elif config.model_type in FAMILIES:
        family = FAMILIES[config.model_type]
    else:
        family = FAMILIES.get(config.get_text_config().model_type, Family)
    return family()
