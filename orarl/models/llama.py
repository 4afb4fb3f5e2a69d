"""Llama, and the models that have its blocks."""

from orarl.models.family import Family


class Llama(Family):
    model_types = "llama", "mistral"
    shares_prefix = llama_blocks = vllm_takes_adapters = True
