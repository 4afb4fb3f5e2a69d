"""What the trainer must know about a kind of model. A family is a subclass that says where it differs from the base."""

from typing import Any

from orarl.models.tool_calls import CallFormat
from orarl.models.vision import VisionFormat
from orarl.types import THINK

# With any of these in its config, even a known model mixes tokens or computes its logits in another way.
_UNUSUAL_OPTIONS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "auto_map")


class Family:
    """A model of which nothing is assumed. Each row computes its whole prompt, through transformers' forward pass."""

    # The values of `model_type` in config.json that belong to this family.
    model_types: tuple[str, ...] = ()
    # Whether tokens mix only in plain or sliding-window attention, or in the layers that are named below, and the
    # logits are the head's output. Rows can then share a prefix. Test that against `actor.share_prefix=false`.
    shares_prefix = False
    # Whether its blocks are Llama's, with or without norms on queries and keys.
    llama_blocks = False
    # Whether vLLM can apply LoRA to all of its linear layers, under the names that transformers has for them.
    vllm_takes_adapters = False

    # The class names of its layers that mix tokens in another way than plain attention.
    recurrent_layer: str | None = None  # the gated delta rule
    convolution_layer: str | None = None  # a gated short convolution
    indexed_layer: str | None = None  # attention whose keys are picked by an indexer

    # How it takes images and video.
    vision: type[VisionFormat] | None = None
    # The tags around its thinking, if its chat template does not show them.
    thinking = THINK
    # How it calls tools, if that is in none of the built-in formats.
    calls: CallFormat | None = None

    def can_share_prefix(self, config: Any) -> bool:
        """Say whether the rows of a model with this config can share a prefix."""
        if not self.shares_prefix:
            return False
        text_config = config.get_text_config()
        return not any(getattr(text_config, name, None) for name in _UNUSUAL_OPTIONS)

    def logit_softcap(self, config: Any) -> float | None:
        """Return `cap` if the model's logits are `cap * tanh(output / cap)` of the head's output."""
        return None


def overflows_float16(config: Any) -> bool:
    """Say whether a model's activations are known to pass 65,504, the largest value of float16."""
    return config.model_type.startswith(("gemma", "glm4"))
