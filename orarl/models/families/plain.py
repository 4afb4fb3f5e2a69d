"""Models that need nothing but to be named."""

from orarl.models.family import Family


class Plain(Family):
    """These models can share a prefix, and otherwise run through transformers' forward pass."""

    model_types = ("gemma", "gemma3_text", "gpt2", "gpt_neox", "mixtral", "olmo2", "phi3", "smollm3", "starcoder2")
    shares_prefix = True
