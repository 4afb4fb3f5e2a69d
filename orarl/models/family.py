"""What the trainer must know of a kind of model. A family is a subclass that says where it differs from this."""

from typing import Any

from orarl.models.tool_calls import CallFormat
from orarl.models.vision import VisionFormat
from orarl.types import THINK

# Options with which even a known model mixes tokens, or makes its logits, in a way of its own.
_UNUSUAL = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "auto_map"


class Family:
    """A model of which nothing is assumed: each row computes its own prompt, through transformers' own forward pass."""

    model_types: tuple[str, ...] = ()  # as config.json has them
    # Whether tokens mix only in plain or sliding-window attention, or in the layers that are named below, and
    # the logits are the head's output. Rows can then share a prompt. Test that against `actor.share_prefix=false`.
    shares_prefix = False
    llama_blocks = False  # whether its blocks are Llama's, with or without norms on queries and keys
    vllm_takes_adapters = False  # whether vLLM can apply LoRA to all of its linear layers, by their names here
    recurrent_layer: str | None = None  # the class of its gated delta-rule layers
    convolution_layer: str | None = None  # the class of its gated short convolutions
    indexed_layer: str | None = None  # the class of its attention layers whose keys are picked by an indexer
    vision: type[VisionFormat] | None = None  # how it takes images and video
    thinking = THINK  # where its chat template does not say
    calls: CallFormat | None = None  # how it calls tools, where that is in none of the forms that we know

    def can_share_prefix(self, config: Any) -> bool:
        return self.shares_prefix and not any(getattr(config.get_text_config(), name, None) for name in _UNUSUAL)

    def logit_softcap(self, config: Any) -> float | None:
        """Return `cap` if the model's logits are `cap * tanh(output / cap)` of the head's output."""
        return None
