"""Models that share a prompt, and need nothing else of their own."""

from orarl.models.family import Family


class Plain(Family):
    model_types = "gemma", "gemma3_text", "gpt2", "gpt_neox", "mixtral", "olmo2", "phi3", "smollm3", "starcoder2"
    shares_prefix = True
