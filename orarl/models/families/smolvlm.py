"""SmolVLM and SmolVLM2. Every frame is one tile; so is an image, which the processor would split into up to 17."""

from typing import Any

import torch
from torch import Tensor

from orarl import versions
from orarl.models.family import Family
from orarl.models.vision import EngineItem, VisionFormat, metadata
from orarl.types import Media

BICUBIC = 3  # Pillow's number for that filter


class SmolVlmFormat(VisionFormat):
    tower = ("vision_model", "connector")
    factor = 1  # the processor scales to its tile
    # The processor's Lanczos filter falls back to bicubic with some libraries, so a run could not move between them.
    processor_options = {"do_image_splitting": False, "resample": BICUBIC}

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.feature_tokens = (processor.image_token,)

    def expand(self, media: Media) -> str:
        if media.kind == "image":
            return versions.smolvlm_image_text(self.processor)
        shapes = {"pixel_values": torch.empty(1, len(media.times)), "video_metadata": [metadata(media)]}
        return versions.smolvlm_video_text(self.processor, shapes)

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:
        output = model.get_image_features(pixels["pixel_values"], pixels.get("pixel_attention_mask"))
        return versions.smolvlm_features(output)[:, None]

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        """vLLM's model knows no video, so each frame is an image."""
        return [
            EngineItem("image", {"image_embeds": tile}, len(tile)) for tile in features.chunk(len(media.times) or 1)
        ]


class SmolVlm(Family):
    model_types = ("smolvlm",)
    shares_prefix = llama_blocks = True
    vision = SmolVlmFormat
