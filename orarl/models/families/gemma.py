"""Gemma 4, on text only."""

from typing import Any

from orarl.models.family import Family


class Gemma4(Family):
    """Its logits are capped, and its last layers may reuse the keys and values of earlier ones."""

    model_types = ("gemma4_text", "gemma4_unified_text")
    shares_prefix = True

    def can_share_prefix(self, config: Any) -> bool:
        text_config = config.get_text_config()
        # With the value "vision", only an image's tokens see later ones, and we give this family no images.
        is_causal = text_config.use_bidirectional_attention != "all"
        return is_causal and not getattr(text_config, "auto_map", None)

    def logit_softcap(self, config: Any) -> float | None:
        return config.get_text_config().final_logit_softcapping
