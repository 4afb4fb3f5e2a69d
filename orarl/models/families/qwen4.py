"""Qwen4 has the linear attention of Qwen3.5, beside attention whose keys are picked by an indexer."""

from orarl.models.families.qwen_vl import Qwen3Format
from orarl.models.family import Family


class Qwen4(Family):
    """These are the dense models. In the mixtures of experts, n-gram embeddings mix tokens, so they share no prefix."""

    model_types = ("qwen4_text",)
    shares_prefix = True
    recurrent_layer = "Qwen4TextGatedDeltaNet"
    indexed_layer = "Qwen4TextAttention"


class Qwen4Vl(Qwen4):
    """Qwen4 takes media as Qwen3-VL does."""

    model_types = ("qwen4",)
    vision = Qwen3Format
