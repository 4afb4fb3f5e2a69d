"""Qwen's language models. Those that also take media are in qwen_vl.py."""

from orarl.models.family import Family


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
